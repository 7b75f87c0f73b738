import java.time.Duration;
import java.util.List;
import java.util.Properties;
import java.util.Set;
import java.util.function.BooleanSupplier;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.errors.TimeoutException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** The consume-transform-produce loop. See ../README.md. */
final class Transform {
  private static final int ABORT_EVERY = 4;

  private Transform() {}

  static void run(
      String input, String output, String group, Properties settings, BooleanSupplier running) {
    settings.put("group.id", group);
    settings.put("isolation.level", "read_committed");
    settings.put("enable.auto.commit", "false");
    settings.put("auto.offset.reset", "earliest");
    var out = new StringSerializer();
    var in = new StringDeserializer();
    try (var producer = new KafkaProducer<>(settings, out, out);
        var consumer = new KafkaConsumer<>(settings, in, in)) {
      producer.initTransactions();
      consumer.subscribe(List.of(input));
      for (int count = 0; running.getAsBoolean(); ) {
        var records = consumer.poll(Duration.ofMillis(100));
        if (records.isEmpty()) {
          continue;
        }
        producer.beginTransaction();
        try {
          for (var it : records) {
            producer.send(new ProducerRecord<>(output, it.value(), it.value()));
          }
          producer.flush();
          producer.sendOffsetsToTransaction(records.nextOffsets(), consumer.groupMetadata());
          if (++count % ABORT_EVERY != 0) {
            producer.commitTransaction();
            continue;
          }
        } catch (TimeoutException error) {
          throw error;
        } catch (KafkaException error) {
          error.printStackTrace();
        }
        // This throws if the error was fatal.
        producer.abortTransaction();
        consumer
            .committed(consumer.assignment())
            .forEach(
                (partition, commit) -> {
                  if (commit == null) {
                    consumer.seekToBeginning(Set.of(partition));
                  } else {
                    consumer.seek(partition, commit);
                  }
                });
      }
    }
  }
}
