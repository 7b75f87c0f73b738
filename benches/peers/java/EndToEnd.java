import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * For each line SERVER PARTITIONS SIZE MILLISECONDS [KEY=VALUE...] of its input, makes such a
 * topic, and prints how long a lone record takes to reach a consumer that waits on all partitions.
 */
public final class EndToEnd {
  private static final Duration PATIENCE = Duration.ofMinutes(1);
  private static final long WARM_UP_MS = 1000;

  private final String topic;
  private final int partitions;
  private final byte[] value;
  private final KafkaProducer<byte[], byte[]> producer;
  private final KafkaConsumer<byte[], byte[]> consumer;
  private int sent;

  private EndToEnd(
      NewTopic topic,
      int size,
      KafkaProducer<byte[], byte[]> producer,
      KafkaConsumer<byte[], byte[]> consumer) {
    this.topic = topic.name();
    this.partitions = topic.numPartitions();
    this.value = new byte[size];
    this.producer = producer;
    this.consumer = consumer;
  }

  public static void main(String[] unused) throws Exception {
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      System.out.println(run(line.trim().split(" ")));
    }
  }

  private static String run(String[] words) throws Exception {
    Map<String, String> settings = new HashMap<>();
    for (int at = 4; at < words.length; at++) {
      settings.put(words[at].split("=")[0], words[at].split("=")[1]);
    }
    var topic = new NewTopic("bench-" + System.nanoTime(), Integer.parseInt(words[1]), (short) 1);
    Map<String, Object> defaults = Map.of("bootstrap.servers", words[0]);
    // The default of 5 ms would be most of the figure.
    Map<String, Object> prompt = Map.of("bootstrap.servers", words[0], "linger.ms", 0);
    var encoder = new ByteArraySerializer();
    var decoder = new ByteArrayDeserializer();
    try (Admin admin = Admin.create(defaults)) {
      admin.createTopics(List.of(topic.configs(settings))).all().get();
      List<Long> times;
      try (var producer = new KafkaProducer<>(prompt, encoder, encoder);
          var consumer = new KafkaConsumer<>(defaults, decoder, decoder)) {
        var load = new EndToEnd(topic, Integer.parseInt(words[2]), producer, consumer);
        load.touchEveryPartition();
        load.time(WARM_UP_MS);
        times = load.time(Long.parseLong(words[3]));
      }
      admin.deleteTopics(List.of(topic.name())).all().get();
      Collections.sort(times);
      return String.format(
          Locale.ROOT,
          "{\"records\": %d, \"end_to_end_latency_us\": {\"p50\": %.1f, \"p99\": %.1f}}",
          times.size(),
          times.get(times.size() / 2) / 1e3,
          times.get(times.size() * 99 / 100) / 1e3);
    }
  }

  /** A partition's first record costs more than its others. */
  private void touchEveryPartition() throws Exception {
    List<TopicPartition> all = new ArrayList<>();
    for (int partition = 0; partition < partitions; partition++) {
      all.add(new TopicPartition(topic, partition));
    }
    consumer.assign(all);
    consumer.seekToBeginning(all);
    // Finding a partition's start waits until it has a leader.
    all.forEach(consumer::position);
    List<Future<RecordMetadata>> acks = new ArrayList<>();
    while (sent < partitions) {
      acks.add(send());
    }
    for (Future<RecordMetadata> ack : acks) {
      ack.get();
    }
    receive(partitions);
  }

  /** Sends one record at a time, to the partitions in turn. The times are in nanoseconds. */
  private List<Long> time(long milliseconds) throws Exception {
    List<Long> times = new ArrayList<>();
    long end = System.nanoTime() + milliseconds * 1_000_000;
    for (long began = System.nanoTime(); began < end; began = System.nanoTime()) {
      Future<RecordMetadata> ack = send();
      receive(1);
      times.add(System.nanoTime() - began);
      ack.get();
    }
    return times;
  }

  private Future<RecordMetadata> send() {
    return producer.send(new ProducerRecord<>(topic, sent++ % partitions, null, value));
  }

  private void receive(int records) {
    for (int left = records; left > 0; ) {
      int received = consumer.poll(PATIENCE).count();
      if (received == 0 || received > left) {
        throw new IllegalStateException(received + " records came where " + left + " were due");
      }
      left -= received;
    }
  }
}
