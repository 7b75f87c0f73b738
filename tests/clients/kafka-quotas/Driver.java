import java.io.BufferedReader;
import java.io.ByteArrayOutputStream;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.CreateTopicsOptions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.Metric;
import org.apache.kafka.common.MetricName;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.ThrottlingQuotaExceededException;
import org.apache.kafka.common.quota.ClientQuotaAlteration;
import org.apache.kafka.common.quota.ClientQuotaEntity;
import org.apache.kafka.common.quota.ClientQuotaFilter;
import org.apache.kafka.common.quota.ClientQuotaFilterComponent;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.tools.ConfigCommand;

/** Quotas, through Apache Kafka's own tool and clients. See ../README.md. */
public final class Driver {
  private Driver() {}

  public static void main(String[] args) throws Exception {
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = input.readLine()) != null; ) {
      System.out.println("ok\t" + answer(args[0], List.of(line.split("\t"))));
    }
  }

  private static Object answer(String bootstrap, List<String> words) throws Exception {
    if (words.get(0).equals("kafka-configs")) {
      return runTool(bootstrap, words.subList(1, words.size()));
    }
    String clientId = words.get(1);
    Map<String, Object> settings = Map.of("bootstrap.servers", bootstrap, "client.id", clientId);
    return switch (words.get(0)) {
      case "limit" -> limit(settings, clientId, words.get(2), Double.valueOf(words.get(3)));
      case "produce" -> produce(settings, words.get(2), Integer.parseInt(words.get(3)));
      case "consume" -> consume(settings, words.get(2));
      case "create" -> create(settings, words.get(2), Integer.parseInt(words.get(3)));
      default -> throw new IllegalArgumentException(words.get(0));
    };
  }

  private static String runTool(String bootstrap, List<String> words) throws Exception {
    var arguments = new ArrayList<>(List.of("--bootstrap-server", bootstrap));
    arguments.addAll(words);
    var said = new ByteArrayOutputStream();
    var out = System.out;
    System.setOut(new PrintStream(said, true, StandardCharsets.UTF_8));
    ConfigCommand.main(arguments.toArray(String[]::new));
    System.setOut(out);
    return said.toString(StandardCharsets.UTF_8).strip().replace('\n', ';');
  }

  private static Object limit(Map<String, Object> settings, String id, String key, Double value)
      throws Exception {
    try (var admin = Admin.create(settings)) {
      var entity = new ClientQuotaEntity(Map.of(ClientQuotaEntity.CLIENT_ID, id));
      var ops = List.of(new ClientQuotaAlteration.Op(key, value));
      admin.alterClientQuotas(List.of(new ClientQuotaAlteration(entity, ops))).all().get();
      var only = List.of(ClientQuotaFilterComponent.ofEntity(ClientQuotaEntity.CLIENT_ID, id));
      var found = admin.describeClientQuotas(ClientQuotaFilter.containsOnly(only)).entities().get();
      return found.get(entity).get(key);
    }
  }

  private static long metric(Map<MetricName, ? extends Metric> metrics, String name) {
    var named = metrics.entrySet().stream().filter(each -> each.getKey().name().equals(name));
    return ((Double) named.findAny().orElseThrow().getValue().metricValue()).longValue();
  }

  private static long produce(Map<String, Object> settings, String topic, int bytes)
      throws Exception {
    var plain = new ByteArraySerializer();
    var value = new byte[bytes];
    new java.util.Random(1).nextBytes(value);
    try (var producer = new KafkaProducer<>(settings, plain, plain)) {
      producer.send(new ProducerRecord<>(topic, 0, null, value)).get();
      return metric(producer.metrics(), "produce-throttle-time-max");
    }
  }

  private static long consume(Map<String, Object> settings, String topic) {
    var plain = new ByteArrayDeserializer();
    try (var consumer = new KafkaConsumer<>(settings, plain, plain)) {
      var partition = new TopicPartition(topic, 0);
      consumer.assign(List.of(partition));
      consumer.seek(partition, 0);
      while (consumer.poll(Duration.ofMillis(100)).isEmpty()) {}
      return metric(consumer.metrics(), "fetch-throttle-time-max");
    }
  }

  private static int create(Map<String, Object> settings, String topic, int partitions)
      throws Exception {
    try (var admin = Admin.create(settings)) {
      var once = new CreateTopicsOptions().retryOnQuotaViolation(false);
      admin.createTopics(List.of(new NewTopic(topic, partitions, (short) -1)), once).all().get();
      return 0;
    } catch (ExecutionException error) {
      return ((ThrottlingQuotaExceededException) error.getCause()).throttleTimeMs();
    }
  }
}
