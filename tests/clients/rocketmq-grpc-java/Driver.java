import java.io.BufferedReader;
import java.io.Closeable;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.locks.LockSupport;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientException;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.StaticSessionCredentialsProvider;
import org.apache.rocketmq.client.apis.consumer.ConsumeResult;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.FilterExpressionType;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.Message;
import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.apis.producer.Producer;
import org.apache.rocketmq.client.apis.producer.SendReceipt;
import org.apache.rocketmq.client.apis.producer.Transaction;
import org.apache.rocketmq.client.apis.producer.TransactionResolution;
import org.apache.rocketmq.client.java.impl.producer.SendReceiptImpl;
import org.apache.rocketmq.client.java.message.MessageViewImpl;

/** RocketMQ's gRPC SDK for Java. See ../rocketmq.md. */
public final class Driver {
  private static final String PROPERTY = "property.";
  private static final PrintStream OUT =
      new PrintStream(new FileOutputStream(FileDescriptor.out), true, StandardCharsets.UTF_8);

  private final ClientServiceProvider provider = ClientServiceProvider.loadService();
  private final Map<String, Closeable> clients = new ConcurrentHashMap<>();

  private Driver() {}

  public static void main(String[] arguments) throws IOException {
    System.setProperty("user.home", arguments[0]);
    System.setOut(System.err);
    Driver driver = new Driver();
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = input.readLine()) != null; ) {
      String[] words = line.split("\t");
      new Thread(() -> driver.answer(words)).start();
    }
    Runtime.getRuntime().halt(0);
  }

  private static void say(String id, String kind, List<String> fields) {
    OUT.println(id + "\t" + kind + (fields.isEmpty() ? "" : "\t" + String.join("\t", fields)));
  }

  private void answer(String[] words) {
    Map<String, String> keys = new HashMap<>();
    for (int at = 2; at < words.length; at++) {
      String[] pair = words[at].split("=", 2);
      keys.put(pair[0], pair[1]);
    }
    try {
      say(words[0], "ok", run(words[0], words[1], keys));
    } catch (Exception error) {
      StringBuilder why = new StringBuilder();
      for (Throwable cause = error; cause != null; cause = cause.getCause()) {
        why.append(cause).append(' ');
      }
      say(words[0], "failed", List.of("why=" + why.toString().replaceAll("\\s+", " ")));
    }
  }

  private List<String> run(String id, String command, Map<String, String> keys) throws Exception {
    switch (command) {
      case "producer" -> clients.put(id, producer(id, keys));
      case "consumer" -> startConsumer(id, keys);
      case "send" -> {
        return send((Producer) clients.get(keys.get("client")), keys);
      }
      case "recall" ->
          ((Producer) clients.get(keys.get("client")))
              .recallMessage(keys.get("topic"), keys.get("handle"));
      case "close" -> clients.remove(keys.get("client")).close();
      default -> throw new UnsupportedOperationException(command);
    }
    return List.of();
  }

  private static ClientConfiguration connection(Map<String, String> keys) {
    var builder = ClientConfiguration.newBuilder().setEndpoints(keys.get("address"));
    if (keys.containsKey("tls")) {
      builder.enableSsl(Boolean.parseBoolean(keys.get("tls")));
    }
    if (keys.containsKey("access_key")) {
      builder.setCredentialProvider(
          new StaticSessionCredentialsProvider(keys.get("access_key"), keys.get("secret_key")));
    }
    return builder.setRequestTimeout(Duration.ofSeconds(30)).build();
  }

  private Producer producer(String id, Map<String, String> keys) throws ClientException {
    var builder = provider.newProducerBuilder().setClientConfiguration(connection(keys));
    if (keys.containsKey("check")) {
      boolean commits = keys.get("check").equals("commit");
      builder.setTransactionChecker(
          message -> {
            say(id, "check", describe(message));
            return commits ? TransactionResolution.COMMIT : TransactionResolution.ROLLBACK;
          });
    }
    return builder.setTopics(keys.get("topic")).build();
  }

  private Message message(Map<String, String> keys) {
    var builder = provider.newMessageBuilder();
    keys.forEach(
        (key, value) -> {
          switch (key) {
            case "client", "half" -> {}
            case "topic" -> builder.setTopic(value);
            case "body" -> builder.setBody(value.getBytes(StandardCharsets.UTF_8));
            case "tag" -> builder.setTag(value);
            case "keys" -> builder.setKeys(value.split(" "));
            case "order" -> builder.setMessageGroup(value);
            case "deliver_at" -> builder.setDeliveryTimestamp(Long.parseLong(value));
            default -> {
              if (!key.startsWith(PROPERTY)) {
                throw new UnsupportedOperationException(key);
              }
              builder.addProperty(key.substring(PROPERTY.length()), value);
            }
          }
        });
    return builder.build();
  }

  private List<String> send(Producer producer, Map<String, String> keys) throws ClientException {
    SendReceipt receipt;
    if (keys.containsKey("half")) {
      Transaction transaction = producer.beginTransaction();
      receipt = producer.send(message(keys), transaction);
      switch (keys.get("half")) {
        case "commit" -> transaction.commit();
        case "rollback" -> transaction.rollback();
        default -> {}
      }
    } else {
      receipt = producer.send(message(keys));
    }
    List<String> fields = new ArrayList<>(List.of("id=" + receipt.getMessageId()));
    fields.add("offset=" + ((SendReceiptImpl) receipt).getOffset());
    if (receipt.getRecallHandle() != null && !receipt.getRecallHandle().isEmpty()) {
      fields.add("handle=" + receipt.getRecallHandle());
    }
    return fields;
  }

  private static String body(MessageView message) {
    return StandardCharsets.UTF_8.decode(message.getBody()).toString();
  }

  private static List<String> describe(MessageView message) {
    List<String> fields = new ArrayList<>();
    fields.add("id=" + message.getMessageId());
    fields.add("topic=" + message.getTopic());
    fields.add("body=" + body(message));
    fields.add("tag=" + message.getTag().orElse(""));
    fields.add("keys=" + String.join(" ", message.getKeys()));
    fields.add("order=" + message.getMessageGroup().orElse(""));
    fields.add("attempt=" + message.getDeliveryAttempt());
    fields.add("offset=" + ((MessageViewImpl) message).getOffset());
    fields.add("corrupted=" + ((MessageViewImpl) message).isCorrupted());
    message.getProperties().forEach((name, value) -> fields.add(PROPERTY + name + "=" + value));
    return fields;
  }

  /** Reports a delivery, and tells whether it succeeds. */
  private static boolean consume(String id, Map<String, String> keys, MessageView message) {
    say(id, "message", describe(message));
    return !body(message).equals(keys.get("fail"));
  }

  private void startConsumer(String id, Map<String, String> keys) throws ClientException {
    FilterExpression filter =
        keys.containsKey("sql")
            ? new FilterExpression(keys.get("sql"), FilterExpressionType.SQL92)
            : new FilterExpression(keys.getOrDefault("tags", "*"), FilterExpressionType.TAG);
    Map<String, FilterExpression> subscription = Map.of(keys.get("topic"), filter);
    switch (keys.getOrDefault("kind", "push")) {
      case "push" ->
          clients.put(
              id,
              provider
                  .newPushConsumerBuilder()
                  .setClientConfiguration(connection(keys))
                  .setConsumerGroup(keys.get("group"))
                  .setSubscriptionExpressions(subscription)
                  .setMessageListener(
                      it -> consume(id, keys, it) ? ConsumeResult.SUCCESS : ConsumeResult.FAILURE)
                  .build());
      case "simple" -> {
        SimpleConsumer consumer =
            provider
                .newSimpleConsumerBuilder()
                .setClientConfiguration(connection(keys))
                .setConsumerGroup(keys.get("group"))
                .setSubscriptionExpressions(subscription)
                .setAwaitDuration(Duration.ofSeconds(5))
                .build();
        clients.put(id, consumer);
        new Thread(() -> receiveUntilClosed(id, keys, consumer)).start();
      }
      default -> throw new UnsupportedOperationException(keys.get("kind"));
    }
  }

  private void receiveUntilClosed(String id, Map<String, String> keys, SimpleConsumer consumer) {
    var invisible = Duration.ofMillis(Long.parseLong(keys.getOrDefault("invisible_ms", "30000")));
    while (clients.containsKey(id)) {
      try {
        for (MessageView message : consumer.receive(1, invisible)) {
          if (consume(id, keys, message)) {
            consumer.ack(message);
          } else {
            consumer.changeInvisibleDuration(message, Duration.ofSeconds(1));
          }
        }
      } catch (ClientException | RuntimeException error) {
        System.err.println("consumer " + id + ": " + error);
        LockSupport.parkNanos(200_000_000);
      }
    }
  }
}
