import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import java.util.StringJoiner;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.storage.internals.log.LogConfig;

/** What Kafka's broker knows of topic configs, from its own class. See ../README.md. */
public final class Driver {
  private Driver() {}

  public static void main(String[] args) {
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    input.lines().forEach(line -> System.out.println(answer(line.split("\t", -1))));
  }

  private static String answer(String[] words) {
    var line = new StringJoiner("\t").add("ok");
    switch (words[0]) {
      case "names" -> LogConfig.nonInternalConfigNames().forEach(line::add);
      case "default" -> {
        var key = LogConfig.configKeys().get(words[1]);
        line.add(key.type.name()).add(ConfigDef.convertToString(key.defaultValue, key.type));
      }
      case "check" -> {
        try {
          LogConfig.validate(Map.of(words[1], words[2]));
        } catch (KafkaException refusal) {
          return "refused";
        }
      }
      default -> throw new IllegalArgumentException(words[0]);
    }
    return line.toString();
  }
}
