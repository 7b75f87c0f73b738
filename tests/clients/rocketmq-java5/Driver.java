// RocketMQ's Java client over remoting. ../rocketmq.md has the lines that it speaks.
// What differs between 4.9 and 5.5 is in Release.java.

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.stream.Stream;
import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.MessageSelector;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.remoting.RPCHook;

public class Driver {
    static final int INTERVAL_MS = 1000;
    // The library's 3 s are too few on a busy machine. Release 4 waits this long even after a connection breaks.
    static final int TIMEOUT_MS = 25_000;
    static final PrintStream OUT = new PrintStream(System.out, true, UTF_8);
    static final Map<String, DefaultMQProducer> PRODUCERS = new ConcurrentHashMap<>();
    static final Map<String, Runnable> CLOSERS = new ConcurrentHashMap<>();

    final String id;
    final Map<String, String> keys = new HashMap<>();

    Driver(String[] fields) {
        id = fields[0];
        Stream.of(fields).skip(2).map(it -> it.split("=", 2)).forEach(it -> keys.put(it[0], it[1]));
    }

    public static void main(String[] arguments) throws Exception {
        // The library looks its own host up, and there is no name service.
        var hosts = Path.of(arguments[0], "hosts");
        Files.writeString(hosts, "127.0.0.1 localhost " + Files.readString(Path.of("/proc/sys/kernel/hostname")));
        System.setProperty("jdk.net.hosts.file", hosts.toString());
        System.setProperty("user.home", arguments[0]);
        System.setProperty("rocketmq.log.level", "warn");
        System.setProperty("rocketmq.client.logLevel", "WARN");
        for (var name : List.of("rebalance.waitInterval", "rebalance.lockInterval", "unlockDelayTimeMills")) {
            System.setProperty("rocketmq.client." + name, String.valueOf(4 * INTERVAL_MS));
        }
        System.setOut(System.err);
        new BufferedReader(new InputStreamReader(System.in, UTF_8)).lines().forEach(line -> {
            var fields = line.split("\t");
            new Thread(() -> new Driver(fields).answer(fields[1])).start();
        });
        Runtime.getRuntime().halt(0);
    }

    void answer(String command) {
        try {
            say("ok", switch (command) {
                case "producer" -> producer();
                case "send" -> send(PRODUCERS.get(keys.get("client")));
                case "recall" -> Release.recall(PRODUCERS.get(keys.get("client")), keys.get("topic"), keys.get("handle"));
                case "consumer" -> consumer();
                case "close" -> close();
                case "mqadmin" -> Release.mqadmin(keys.get("arguments") + " -n " + keys.get("address"), signer());
                default -> throw new IllegalArgumentException(command);
            });
        } catch (Throwable error) {
            var why = new StringBuilder();
            for (var cause = error; cause != null; cause = cause.getCause()) {
                why.append(cause).append(' ');
            }
            say("failed", Map.of("why", why));
        }
    }

    void say(String kind, Map<String, ?> fields) {
        var line = new StringBuilder(id + "\t" + kind);
        fields.forEach((key, value) -> {
            if (value != null) {
                line.append("\t" + key + "=" + value.toString().replace("\n", "\\n").replace('\t', ' '));
            }
        });
        OUT.println(line);
    }

    Map<String, ?> close() {
        CLOSERS.remove(keys.get("client")).run();
        return Map.of();
    }

    RPCHook signer() {
        var key = keys.get("access_key");
        return key == null ? null : new AclClientRPCHook(new SessionCredentials(key, keys.get("secret_key")));
    }

    <T extends ClientConfig> T connected(T client) {
        client.setNamesrvAddr(keys.get("address"));
        client.setInstanceName(id);
        client.setUseTLS(keys.containsKey("tls"));
        if (keys.containsKey("brisk")) {
            client.setPollNameServerInterval(INTERVAL_MS);
            client.setHeartbeatBrokerInterval(INTERVAL_MS);
        }
        client.setMqClientApiTimeout(TIMEOUT_MS);
        return client;
    }

    DefaultMQProducer started(DefaultMQProducer producer) throws Exception {
        connected(producer).setSendMsgTimeout(TIMEOUT_MS);
        producer.start();
        return producer;
    }

    Map<String, ?> producer() throws Exception {
        var group = keys.get("group");
        var producer = started(keys.containsKey("check") ? checkable(group) : new DefaultMQProducer(group, signer()));
        PRODUCERS.put(id, producer);
        CLOSERS.put(id, producer::shutdown);
        return Map.of();
    }

    DefaultMQProducer checkable(String group) {
        var producer = new TransactionMQProducer(group, signer());
        producer.setTransactionListener(new TransactionListener() {
            @Override
            public LocalTransactionState executeLocalTransaction(Message message, Object half) {
                return verdict((String) half);
            }

            @Override
            public LocalTransactionState checkLocalTransaction(MessageExt message) {
                say("check", Map.of("id", message.getTransactionId(), "body", new String(message.getBody(), UTF_8)));
                return verdict(keys.get("check"));
            }
        });
        return producer;
    }

    static LocalTransactionState verdict(String word) {
        return switch (word) {
            case "commit" -> LocalTransactionState.COMMIT_MESSAGE;
            case "rollback" -> LocalTransactionState.ROLLBACK_MESSAGE;
            default -> LocalTransactionState.UNKNOW;
        };
    }

    Message message(String body) {
        var message = new Message(keys.get("topic"), body.getBytes(UTF_8));
        keys.forEach((key, value) -> {
            switch (key) {
                case "tag" -> message.setTags(value);
                case "keys" -> message.setKeys(value);
                case "delay_level" -> message.setDelayTimeLevel(Integer.parseInt(value));
                case "deliver_at" -> Release.deliverAt(message, Long.parseLong(value));
                default -> {
                    if (key.startsWith("property.")) {
                        message.putUserProperty(key.substring("property.".length()), value);
                    }
                }
            }
        });
        return message;
    }

    Map<String, ?> send(DefaultMQProducer producer) throws Exception {
        var message = message(keys.get("body"));
        if (keys.containsKey("half")) {
            return receipt(producer.sendMessageInTransaction(message, keys.get("half")));
        }
        if (keys.containsKey("order")) {
            return receipt(producer.send(message, new SelectMessageQueueByHash(), keys.get("order")));
        }
        return switch (keys.getOrDefault("mode", "sync")) {
            case "sync" -> receipt(producer.send(message));
            case "async" -> receipt(sendAsync(producer, message).get());
            case "batch" -> receipt(producer.send(Stream.of(keys.get("body").split(" ")).map(this::message).toList()));
            case "request" -> Map.of("body", new String(producer.request(message, TIMEOUT_MS).getBody(), UTF_8));
            case "oneway" -> {
                producer.sendOneway(message);
                yield Map.of();
            }
            default -> throw new IllegalArgumentException(keys.get("mode"));
        };
    }

    static CompletableFuture<SendResult> sendAsync(DefaultMQProducer producer, Message message) throws Exception {
        var sent = new CompletableFuture<SendResult>();
        producer.send(message, new SendCallback() {
            @Override
            public void onSuccess(SendResult result) {
                sent.complete(result);
            }

            @Override
            public void onException(Throwable error) {
                sent.completeExceptionally(error);
            }
        });
        return sent;
    }

    static Map<String, ?> receipt(SendResult result) {
        if (result.getSendStatus() != SendStatus.SEND_OK) {
            throw new IllegalStateException(result.toString());
        }
        var fields = new HashMap<String, Object>();
        fields.put("id", result.getMsgId());
        fields.put("offset_id", result.getOffsetMsgId());
        fields.put("queue", result.getMessageQueue().getQueueId());
        fields.put("offset", result.getQueueOffset());
        fields.put("handle", Release.recallHandle(result));
        return fields;
    }

    MessageSelector filter() {
        var sql = keys.get("sql");
        return sql == null ? MessageSelector.byTag(keys.getOrDefault("tags", "*")) : MessageSelector.bySql(sql);
    }

    Map<String, ?> consumer() throws Exception {
        var kind = keys.getOrDefault("kind", "push");
        if (kind.equals("lite")) {
            return liteConsumer();
        }
        var group = keys.get("group");
        var consumer = connected(new DefaultMQPushConsumer(group, signer(), new AllocateMessageQueueAveragely()));
        if (!keys.containsKey("from")) {
            consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        }
        consumer.setMaxReconsumeTimes(Integer.parseInt(keys.getOrDefault("retries", "-1")));
        switch (kind) {
            case "push", "orderly" -> { }
            case "broadcast" -> Release.broadcast(consumer);
            case "pop" -> Release.pop(consumer);
            default -> throw new IllegalArgumentException(kind);
        }
        consumer.subscribe(keys.get("topic"), filter());
        var started = new ArrayList<Runnable>(List.of(consumer::shutdown));
        if (keys.containsKey("reply")) {
            PRODUCERS.put(id, started(new DefaultMQProducer(group + "-replies", signer())));
            started.add(PRODUCERS.get(id)::shutdown);
        }
        if (kind.equals("orderly")) {
            consumer.registerMessageListener((MessageListenerOrderly) (messages, context) ->
                handle(messages.get(0)) ? ConsumeOrderlyStatus.SUCCESS : ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT);
        } else {
            consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
                // The shortest delays: 10 s, and 1 s.
                context.setDelayLevelWhenNextConsume(kind.equals("pop") ? 0 : 1);
                return handle(messages.get(0)) ? ConsumeConcurrentlyStatus.CONSUME_SUCCESS : ConsumeConcurrentlyStatus.RECONSUME_LATER;
            });
        }
        consumer.start();
        CLOSERS.put(id, () -> started.forEach(Runnable::run));
        return Map.of();
    }

    Map<String, ?> liteConsumer() throws Exception {
        var consumer = connected(new DefaultLitePullConsumer(keys.get("group"), signer()));
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.setAutoCommitIntervalMillis(INTERVAL_MS);
        consumer.subscribe(keys.get("topic"), filter());
        consumer.start();
        CLOSERS.put(id, consumer::shutdown);
        new Thread(() -> {
            while (consumer.isRunning()) {
                consumer.poll(INTERVAL_MS).forEach(this::handle);
            }
        }).start();
        return Map.of();
    }

    /** Returns whether the message is to be acknowledged. */
    boolean handle(MessageExt message) {
        var body = new String(message.getBody(), UTF_8);
        var fields = new HashMap<String, Object>();
        fields.put("id", message.getMsgId());
        fields.put("topic", message.getTopic());
        fields.put("body", body);
        fields.put("tag", message.getTags());
        fields.put("keys", message.getKeys());
        fields.put("attempt", message.getReconsumeTimes() + 1);
        fields.put("queue", message.getQueueId());
        fields.put("offset", message.getQueueOffset());
        message.getProperties().forEach((name, value) -> fields.put("property." + name, value));
        say("message", fields);
        if (keys.containsKey("reply")) {
            try {
                PRODUCERS.get(id).send(MessageUtil.createReplyMessage(message, (keys.get("reply") + body).getBytes(UTF_8)));
            } catch (Exception error) {
                error.printStackTrace();
                return false;
            }
        }
        return !body.equals(keys.get("fail"));
    }
}
