import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.Arrays;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.StringJoiner;
import java.util.concurrent.ExecutionException;
import java.util.function.BooleanSupplier;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.GroupListing;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.ScramCredentialInfo;
import org.apache.kafka.clients.admin.ScramMechanism;
import org.apache.kafka.clients.admin.UserScramCredentialUpsertion;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.protocol.Errors;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Apache Kafka's own client. See ../README.md. */
public final class Driver {
  private static final BufferedReader INPUT =
      new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));

  private Driver() {}

  public static void main(String[] args) throws Exception {
    var settings = new Properties();
    settings.put("bootstrap.servers", args[1]);
    for (String word : args) {
      String[] pair = word.split("=", 2);
      if (pair.length == 2) {
        settings.put(pair[0], pair[1]);
      }
    }
    // The library asks only those issuers for a JWT that this property lists.
    System.setProperty(
        "org.apache.kafka.sasl.oauthbearer.allowed.urls",
        settings.getProperty("sasl.oauthbearer.token.endpoint.url", ""));
    switch (args[0]) {
      case "produce" -> produce(args[2], settings);
      case "consume" -> consume(args[2], args[3], settings);
      case "transform" -> Transform.run(args[2], args[3], args[4], settings, inputIsOpen());
      case "admin" -> admin(settings);
      default -> throw new IllegalArgumentException(args[0]);
    }
  }

  private static void say(Object... fields) {
    var line = new StringJoiner("\t");
    Arrays.stream(fields).forEach(field -> line.add(field == null ? "NULL" : field.toString()));
    System.out.println(line);
  }

  private static String nullable(String text) {
    return text.equals("NULL") ? null : text;
  }

  private static void produce(String topic, Properties settings) throws Exception {
    var strings = new StringSerializer();
    try (var producer = new KafkaProducer<>(settings, strings, strings)) {
      long lines = 0;
      for (String text; (text = INPUT.readLine()) != null; ) {
        String[] fields = text.split("\t", -1);
        var record =
            new ProducerRecord<>(
                topic, null, Long.valueOf(fields[0]), nullable(fields[1]), nullable(fields[2]));
        for (String header : fields[3].split(",")) {
          String[] pair = header.split("=", 2);
          if (pair.length == 2) {
            record.headers().add(pair[0], pair[1].getBytes(StandardCharsets.UTF_8));
          }
        }
        long line = lines++;
        producer.send(
            record,
            (stored, error) -> {
              if (error != null) {
                say("failed", line, error);
              } else {
                say("ack", line, stored.partition(), stored.offset(), System.currentTimeMillis());
              }
            });
      }
    }
  }

  private static final class Listener implements ConsumerRebalanceListener {
    @Override
    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
      partitions.forEach(each -> say("assigned", each.partition()));
    }

    @Override
    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
      partitions.forEach(each -> say("revoked", each.partition()));
    }
  }

  private static BooleanSupplier inputIsOpen() {
    var reader = new Thread(() -> INPUT.lines().forEach(line -> {}));
    reader.setDaemon(true);
    reader.start();
    return reader::isAlive;
  }

  private static void consume(String topic, String group, Properties settings) {
    settings.put("group.id", group);
    settings.putIfAbsent("auto.offset.reset", "earliest");
    var running = inputIsOpen();
    var strings = new StringDeserializer();
    try (var consumer = new KafkaConsumer<>(settings, strings, strings)) {
      consumer.subscribe(List.of(topic), new Listener());
      while (running.getAsBoolean()) {
        for (var it : consumer.poll(Duration.ofMillis(100))) {
          var headers = new StringJoiner(",");
          for (var header : it.headers()) {
            headers.add(header.key() + "=" + new String(header.value(), StandardCharsets.UTF_8));
          }
          say("record", it.partition(), it.offset(), it.timestamp(), it.key(), it.value(), headers);
        }
      }
    }
  }

  private static void admin(Properties settings) throws Exception {
    try (var client = Admin.create(settings)) {
      for (String text; (text = INPUT.readLine()) != null; ) {
        try {
          var line = new StringJoiner("\t").add("ok");
          answer(client, text.split("\t")).forEach(field -> line.add(field.toString()));
          say(line);
        } catch (ExecutionException error) {
          error.printStackTrace();
          say("refused", Errors.forException(error.getCause()).code());
        }
      }
    }
  }

  private static Collection<?> answer(Admin client, String[] words) throws Exception {
    String name = words.length > 1 ? words[1] : "";
    var names = List.of(name);
    var resource = new ConfigResource(ConfigResource.Type.TOPIC, name);
    switch (words[0]) {
      case "create" -> {
        var topic = new NewTopic(name, Integer.parseInt(words[2]), (short) -1);
        client.createTopics(List.of(topic.configs(Map.of(words[3], words[4])))).all().get();
      }
      case "grow" -> {
        var count = NewPartitions.increaseTo(Integer.parseInt(words[2]));
        client.createPartitions(Map.of(name, count)).all().get();
      }
      case "delete" -> client.deleteTopics(names).all().get();
      case "set" -> {
        var set = new AlterConfigOp(new ConfigEntry(words[2], words[3]), AlterConfigOp.OpType.SET);
        client.incrementalAlterConfigs(Map.of(resource, List.of(set))).all().get();
      }
      case "delete-group" -> client.deleteConsumerGroups(names).all().get();
      case "set-scram" -> {
        var mechanism = ScramMechanism.fromMechanismName("SCRAM-SHA-" + words[2]);
        var info = new ScramCredentialInfo(mechanism, Integer.parseInt(words[3]));
        var upsertion = new UserScramCredentialUpsertion(name, info, words[4]);
        client.alterUserScramCredentials(List.of(upsertion)).all().get();
      }
      case "scram" -> {
        var user = client.describeUserScramCredentials(names).description(name).get();
        return user.credentialInfos().stream()
            .map(it -> it.mechanism().name().replace("SCRAM_SHA_", "") + ":" + it.iterations())
            .toList();
      }
      case "topics" -> {
        return client.listTopics().names().get();
      }
      case "groups" -> {
        return client.listGroups().all().get().stream().map(GroupListing::groupId).toList();
      }
      case "partitions" -> {
        var topic = client.describeTopics(names).allTopicNames().get().get(name);
        return List.of(topic.partitions().size());
      }
      case "members" -> {
        return List.of(client.describeConsumerGroups(names).all().get().get(name).members().size());
      }
      case "config" -> {
        var configs = client.describeConfigs(List.of(resource)).all().get().get(resource);
        return List.of(configs.get(words[2]).value());
      }
      case "committed" -> {
        var offsets = client.listConsumerGroupOffsets(name).partitionsToOffsetAndMetadata().get();
        return List.of(
            offsets.entrySet().stream()
                .filter(each -> each.getKey().topic().equals(words[2]))
                .mapToLong(each -> each.getValue().offset())
                .sum());
      }
      default -> throw new IllegalArgumentException(words[0]);
    }
    return List.of();
  }
}
