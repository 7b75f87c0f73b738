import java.io.OutputStream;
import java.time.Duration;
import java.util.List;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.errors.StreamsUncaughtExceptionHandler.StreamThreadExceptionResponse;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.Stores;
import org.apache.kafka.streams.state.VersionedKeyValueStore;

/** Kafka Streams topologies, exactly once. See ../README.md. */
public final class Driver {
  private static final String STORE = "history";

  private Driver() {}

  private static KStream<String, String> count(KStream<String, String> lines) {
    return lines
        .flatMapValues(line -> List.of(line.split(" ")))
        .groupBy((key, word) -> word)
        .count()
        .toStream()
        .mapValues(count -> count.toString());
  }

  /** Stores each value, and answers "?" with the value that its key had at its time. */
  private static final class History extends ContextualProcessor<String, String, String, String> {
    @Override
    public void process(Record<String, String> record) {
      VersionedKeyValueStore<String, String> store = context().getStateStore(STORE);
      if (record.value().equals("?")) {
        context().forward(record.withValue(store.get(record.key(), record.timestamp()).value()));
      } else {
        store.put(record.key(), record.value(), record.timestamp());
      }
    }
  }

  public static void main(String[] args) throws Exception {
    var settings = new Properties();
    settings.put("bootstrap.servers", args[1]);
    settings.put("application.id", args[4]);
    settings.put("processing.guarantee", "exactly_once_v2");
    settings.put("default.key.serde", Serdes.StringSerde.class);
    settings.put("default.value.serde", Serdes.StringSerde.class);
    for (String word : args) {
      String[] pair = word.split("=", 2);
      if (pair.length == 2) {
        settings.put(pair[0], pair[1]);
      }
    }
    var builder = new StreamsBuilder();
    KStream<String, String> input = builder.stream(args[2]);
    switch (settings.getProperty("topology", "count")) {
      case "count" -> count(input).to(args[3]);
      case "copy" -> input.to(args[3]);
      case "versioned" -> {
        var store = Stores.persistentVersionedKeyValueStore(STORE, Duration.ofHours(1));
        builder.addStateStore(
            Stores.versionedKeyValueStoreBuilder(store, Serdes.String(), Serdes.String()));
        input.process(History::new, STORE).to(args[3]);
      }
      default -> throw new IllegalArgumentException("no such topology");
    }
    try (var streams = new KafkaStreams(builder.build(), settings)) {
      streams.setUncaughtExceptionHandler(
          error -> {
            error.printStackTrace();
            System.out.println("failed\t" + error);
            return StreamThreadExceptionResponse.REPLACE_THREAD;
          });
      streams.start();
      System.in.transferTo(OutputStream.nullOutputStream());
    }
  }
}
