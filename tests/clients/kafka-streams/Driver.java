import java.io.OutputStream;
import java.util.List;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.errors.StreamsUncaughtExceptionHandler.StreamThreadExceptionResponse;

/** Kafka Streams' word count, exactly once. See ../README.md. */
public final class Driver {
  private Driver() {}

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
    builder
        .<String, String>stream(args[2])
        .flatMapValues(line -> List.of(line.split(" ")))
        .groupBy((key, word) -> word)
        .count()
        .toStream()
        .mapValues(count -> count.toString())
        .to(args[3]);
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
