import java.io.IOException;
import java.io.OutputStream;
import java.util.Arrays;
import org.apache.kafka.connect.cli.ConnectDistributed;
import org.apache.kafka.tools.AclCommand;

/** Starts Kafka's own programs. See ../README.md. */
public final class Driver {
  private Driver() {}

  /** Connect then stops in good order, from its shutdown hook. */
  private static void exitWhenInputEnds() {
    try {
      System.in.transferTo(OutputStream.nullOutputStream());
      System.exit(0);
    } catch (IOException error) {
      System.exit(1);
    }
  }

  public static void main(String[] args) {
    String[] rest = Arrays.copyOfRange(args, 1, args.length);
    switch (args[0]) {
      case "acls" -> AclCommand.main(rest);
      case "connect" -> {
        new Thread(Driver::exitWhenInputEnds).start();
        ConnectDistributed.main(rest);
      }
      default -> throw new IllegalArgumentException(args[0]);
    }
  }
}
