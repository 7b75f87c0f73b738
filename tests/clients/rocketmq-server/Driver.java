// Apache RocketMQ itself, to compare with: a name server, a broker and its proxy in one process.
// Arguments: a directory, the first of six ports, and optionally an access key and its secret.

import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.rocketmq.namesrv.NamesrvStartup;
import org.apache.rocketmq.proxy.ProxyStartup;

public class Driver {
    // Off by default.
    static final String FEATURES = "enablePropertyFilter=true recallMessageEnable=true";
    // For a short run on a small, busy machine.
    static final String SIZES = """
        mappedFileSizeCommitLog=16777216 mappedFileSizeTimerLog=5200000 mappedFileSizeConsumeQueue=200000
        maxHashSlotNum=10000 maxIndexNum=100000 waitTimeMillsInSendQueue=60000 transactionCheckInterval=3000""";

    public static void main(String[] arguments) throws Exception {
        var home = Path.of(arguments[0]);
        var port = Integer.parseInt(arguments[1]);
        var names = "127.0.0.1:" + port;
        System.setProperty("user.home", home.toString());
        System.setProperty("rocketmq.home.dir", home.toString());
        System.setProperty("RMQ_PROXY_HOME", home.toString());

        var logins = "";
        var proxyLogins = "";
        if (arguments.length > 2) {
            var user = "{\"username\":\"%s\",\"password\":\"%s\"}".formatted(arguments[2], arguments[3]);
            var client = "{\"accessKey\":\"%s\",\"secretKey\":\"%s\"}".formatted(arguments[2], arguments[3]);
            var users = "org.apache.rocketmq.auth.authentication.provider.LocalAuthenticationMetadataProvider";
            logins = "authenticationEnabled=true authenticationMetadataProvider=%s initAuthenticationUser=%s innerClientAuthenticationCredentials=%s"
                .formatted(users, user, client);
            proxyLogins = ",\"authenticationEnabled\":true,\"authenticationMetadataProvider\":"
                + "\"org.apache.rocketmq.proxy.auth.ProxyAuthenticationMetadataProvider\"";
        }
        // The broker also listens two ports below its own.
        var broker = "namesrvAddr=%s brokerIP1=127.0.0.1 brokerIP2=127.0.0.1 listenPort=%d haListenPort=%d %s %s %s"
            .formatted(names, port + 3, port + 4, FEATURES, SIZES, logins);
        var proxy = "{\"rocketMQClusterName\":\"DefaultCluster\",\"grpcServerPort\":%d,\"remotingListenPort\":%d%s}"
            .formatted(port + 2, port + 5, proxyLogins);

        NamesrvStartup.main0(new String[] {"-c", write(home.resolve("names.conf"), "listenPort=" + port)});
        ProxyStartup.main(new String[] {
            "-pm", "local", "-n", names,
            "-bc", write(home.resolve("broker.conf"), broker),
            "-pc", write(home.resolve("proxy.json"), proxy),
        });
        System.out.println("ready");
        System.in.readAllBytes();
        Runtime.getRuntime().halt(0);
    }

    static String write(Path file, String words) throws Exception {
        return Files.writeString(file, words.replace(' ', '\n')).toString();
    }
}
