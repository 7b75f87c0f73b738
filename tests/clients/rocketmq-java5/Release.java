// What release 5 has and release 4 lacks, or keeps elsewhere.

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.io.PrintStream;
import java.util.Map;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.remoting.RPCHook;
import org.apache.rocketmq.remoting.protocol.heartbeat.MessageModel;
import org.apache.rocketmq.tools.command.MQAdminStartup;

class Release extends MQAdminStartup {
    static void broadcast(DefaultMQPushConsumer consumer) {
        consumer.setMessageModel(MessageModel.BROADCASTING);
    }

    @SuppressWarnings("deprecation")
    static void pop(DefaultMQPushConsumer consumer) throws ReflectiveOperationException {
        consumer.setClientRebalance(false);
        // The pauses before retries begin at 10 s, and have no setting. The last also decides when a message is old.
        var inner = consumer.getDefaultMQPushConsumerImpl();
        var pauses = inner.getClass().getDeclaredField("popDelayLevel");
        pauses.setAccessible(true);
        int[] seconds = (int[]) pauses.get(inner);
        for (int level = 0; level < seconds.length - 1; level++) {
            seconds[level] = level + 1;
        }
    }

    static void deliverAt(Message message, long timeMs) {
        message.setDeliverTimeMs(timeMs);
    }

    static String recallHandle(SendResult result) {
        return result.getRecallHandle();
    }

    static Map<String, ?> recall(DefaultMQProducer producer, String topic, String handle) throws Exception {
        producer.recallMessage(topic, handle);
        return Map.of();
    }

    /** One at a time, since it prints to the process's own streams. Its errors are part of the output. */
    static synchronized Map<String, ?> mqadmin(String arguments, RPCHook signer) {
        var output = new ByteArrayOutputStream();
        var log = System.err;
        var caller = Thread.currentThread();
        System.setOut(new PrintStream(new OutputStream() {
            @Override
            public void write(int next) throws IOException {
                (Thread.currentThread() == caller ? output : log).write(next);
            }
        }, true, UTF_8));
        System.setErr(System.out);
        try {
            // Its commands are made to run once.
            SUB_COMMANDS.clear();
            main0(arguments.split(" "), signer);
        } finally {
            System.setOut(log);
            System.setErr(log);
        }
        return Map.of("output", output.toString(UTF_8));
    }
}
