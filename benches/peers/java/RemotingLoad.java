import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Semaphore;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.rocketmq.client.consumer.AckCallback;
import org.apache.rocketmq.client.consumer.AckResult;
import org.apache.rocketmq.client.consumer.AckStatus;
import org.apache.rocketmq.client.consumer.PopCallback;
import org.apache.rocketmq.client.consumer.PopResult;
import org.apache.rocketmq.client.consumer.PopStatus;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.impl.CommunicationMode;
import org.apache.rocketmq.client.impl.MQClientAPIImpl;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.client.impl.consumer.PullResultExt;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.constant.ConsumeInitMode;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageConst;
import org.apache.rocketmq.common.message.MessageDecoder;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.common.sysflag.PullSysFlag;
import org.apache.rocketmq.remoting.protocol.header.AckMessageRequestHeader;
import org.apache.rocketmq.remoting.protocol.header.ExtraInfoUtil;
import org.apache.rocketmq.remoting.protocol.header.PopMessageRequestHeader;
import org.apache.rocketmq.remoting.protocol.header.PullMessageRequestHeader;

/**
 * Loads a broker through RocketMQ's remoting client. Each line of input asks for one run: {@code
 * NAMESERVER sync|async|pop TOPIC QUEUES MESSAGES SIZE BATCH IN_FLIGHT}.
 *
 * <p>It prints a line when the clock starts, another when it stops, and the figures as JSON once
 * every message of the run has been read back whole, exactly once. Any failure ends the process.
 */
public final class RemotingLoad {
  private static final int PATIENCE_MS = 60_000;
  // No lease ends during a comparison, so a message that comes twice is a fault.
  private static final int INVISIBLE_MS = 3_600_000;
  private static final int POP_MESSAGES_MAX = 32;

  private final DefaultMQProducer producer = new DefaultMQProducer("load");
  private final String topic;
  private final int count;
  private final int batch;
  private final int inFlight;
  // Random for each run. A body is this, with the message's number in its first four bytes.
  private final byte[] pattern;
  private final BitSet seen = new BitSet();
  private final MQClientAPIImpl api;
  private final String broker;
  private final List<MessageQueue> queues;

  private RemotingLoad(String[] words) throws Exception {
    topic = words[2];
    batch = Integer.parseInt(words[6]);
    count = Math.max(Integer.parseInt(words[4]) / batch, 1) * batch;
    inFlight = Integer.parseInt(words[7]);
    pattern = new byte[Integer.parseInt(words[5])];
    ThreadLocalRandom.current().nextBytes(pattern);
    producer.setNamesrvAddr(words[0]);
    producer.setSendMsgTimeout(PATIENCE_MS);
    producer.start();
    api = MQClientManager.getInstance().getOrCreateMQClientInstance(producer).getMQClientAPIImpl();
    var brokers = api.getBrokerClusterInfo(PATIENCE_MS).getBrokerAddrTable();
    broker = brokers.values().iterator().next().selectBrokerAddr();
    queues = findOrCreateTopic(Integer.parseInt(words[3]));
  }

  public static void main(String[] ignored) {
    var orders = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    try {
      for (String line; (line = orders.readLine()) != null; ) {
        String[] words = line.split(" ");
        System.out.println(new RemotingLoad(words).run(words[1]));
      }
    } catch (Exception error) {
      fail(error);
    }
    System.exit(0);
  }

  private static void fail(Throwable error) {
    error.printStackTrace();
    Runtime.getRuntime().halt(1);
  }

  private static void require(boolean holds, String complaint) {
    if (!holds) {
      fail(new IllegalStateException(complaint));
    }
  }

  private List<MessageQueue> findOrCreateTopic(int queueCount) throws Exception {
    for (int tries = 0; ; tries++) {
      try {
        return producer.fetchPublishMessageQueues(topic);
      } catch (MQClientException absent) {
        require(tries < 100, "the topic has no route: " + absent);
        TopicConfig config = new TopicConfig(topic, queueCount, queueCount);
        api.createTopic(broker, "TBW102", config, PATIENCE_MS);
        Thread.sleep(200);
      }
    }
  }

  private String run(String kind) throws Exception {
    long[] starts = new long[queues.size()];
    for (MessageQueue queue : queues) {
      starts[queue.getQueueId()] = api.getMaxOffset(broker, queue, PATIENCE_MS);
    }
    if (kind.equals("pop")) {
      sendAsync(4);
    }
    long[] waits = new long[kind.equals("sync") ? count : 1];
    System.out.println("started");
    long began = System.nanoTime();
    switch (kind) {
      case "sync" -> sendSync(waits);
      case "async" -> sendAsync(inFlight);
      case "pop" -> drain();
      default -> throw new IllegalArgumentException(kind);
    }
    double seconds = (System.nanoTime() - began) / 1e9;
    System.out.println("stopped");
    while (!isAllSeen()) {
      require(System.nanoTime() - began < 2e6 * PATIENCE_MS, "messages are missing");
      for (MessageQueue queue : queues) {
        starts[queue.getQueueId()] = readBack(queue, starts[queue.getQueueId()]);
      }
    }
    producer.shutdown();
    Arrays.sort(waits);
    double p50 = waits[waits.length / 2] / 1e3;
    double p99 = waits[waits.length * 99 / 100] / 1e3;
    return "{\"messages\":%d,\"seconds\":%s,\"p50_us\":%s,\"p99_us\":%s}"
        .formatted(count, seconds, p50, p99);
  }

  private Message message(int number) {
    return new Message(topic, ByteBuffer.wrap(pattern.clone()).putInt(number).array());
  }

  private synchronized void check(MessageExt message) {
    byte[] body = message.getBody();
    boolean isWhole = Arrays.equals(body, 4, body.length, pattern, 4, pattern.length);
    int number = ByteBuffer.wrap(body).getInt();
    require(isWhole && number >= 0 && number < count, "a message is not of this run");
    require(!seen.get(number), "a message came twice");
    seen.set(number);
  }

  private synchronized boolean isAllSeen() {
    return seen.nextClearBit(0) == count;
  }

  private static void checkSent(SendResult result) {
    require(result.getSendStatus() == SendStatus.SEND_OK, "a message was not flushed");
  }

  private void sendSync(long[] waits) throws Exception {
    for (int number = 0; number < count; number++) {
      Message message = message(number);
      long began = System.nanoTime();
      checkSent(producer.send(message));
      waits[number] = System.nanoTime() - began;
    }
  }

  private void sendAsync(int window) throws Exception {
    Semaphore room = new Semaphore(window);
    SendCallback callback =
        new SendCallback() {
          @Override
          public void onSuccess(SendResult result) {
            checkSent(result);
            room.release();
          }

          @Override
          public void onException(Throwable error) {
            fail(error);
          }
        };
    for (int number = 0; number < count; ) {
      List<Message> messages = new ArrayList<>(batch);
      while (messages.size() < batch) {
        messages.add(message(number++));
      }
      room.acquire();
      if (batch == 1) {
        producer.send(messages.get(0), callback);
      } else {
        producer.send(messages, callback);
      }
    }
    room.acquire(window);
  }

  /** Reads a queue to its end, and gives that offset. */
  private long readBack(MessageQueue queue, long start) throws Exception {
    for (long offset = start; ; ) {
      PullMessageRequestHeader pull = new PullMessageRequestHeader();
      pull.setConsumerGroup("check");
      pull.setTopic(topic);
      pull.setQueueId(queue.getQueueId());
      pull.setQueueOffset(offset);
      pull.setMaxMsgNums(1024);
      pull.setSysFlag(PullSysFlag.buildSysFlag(false, false, true, false));
      pull.setCommitOffset(0L);
      pull.setSuspendTimeoutMillis(0L);
      pull.setSubscription("*");
      pull.setSubVersion(0L);
      pull.setExpressionType("TAG");
      var result =
          (PullResultExt) api.pullMessage(broker, pull, PATIENCE_MS, CommunicationMode.SYNC, null);
      if (result.getMessageBinary() == null || result.getMessageBinary().length == 0) {
        return offset;
      }
      MessageDecoder.decodes(ByteBuffer.wrap(result.getMessageBinary())).forEach(this::check);
      offset = result.getNextBeginOffset();
    }
  }

  /**
   * Makes the calls that the push consumer makes. That consumer itself never waits for an ack, so
   * its rate would leave out the acks that a broker has yet to store.
   */
  private void drain() throws Exception {
    CompletableFuture<Void> done = new CompletableFuture<>();
    AtomicInteger working = new AtomicInteger(inFlight);
    for (int worker = 0; worker < inFlight; worker++) {
      new Worker(working, done).pop();
    }
    done.get(PATIENCE_MS, TimeUnit.MILLISECONDS);
  }

  /** POPs, acknowledges each message, and POPs again when all the acks are answered. */
  private final class Worker implements PopCallback, AckCallback {
    private final AtomicInteger working;
    private final CompletableFuture<Void> done;
    private final AtomicInteger unanswered = new AtomicInteger();

    Worker(AtomicInteger working, CompletableFuture<Void> done) {
      this.working = working;
      this.done = done;
    }

    void pop() {
      if (isAllSeen()) {
        if (working.decrementAndGet() == 0) {
          done.complete(null);
        }
        return;
      }
      PopMessageRequestHeader pop = new PopMessageRequestHeader();
      pop.setConsumerGroup(topic);
      pop.setTopic(topic);
      pop.setQueueId(-1);
      pop.setMaxMsgNums(POP_MESSAGES_MAX);
      pop.setInvisibleTime(INVISIBLE_MS);
      pop.setInitMode(ConsumeInitMode.MIN);
      pop.setExpType("TAG");
      pop.setExp("*");
      pop.setBornTime(System.currentTimeMillis());
      try {
        api.popMessageAsync(queues.get(0).getBrokerName(), broker, pop, PATIENCE_MS, this);
      } catch (Exception error) {
        fail(error);
      }
    }

    @Override
    public void onSuccess(PopResult result) {
      if (result.getPopStatus() != PopStatus.FOUND || result.getMsgFoundList().isEmpty()) {
        pop();
        return;
      }
      unanswered.set(result.getMsgFoundList().size());
      for (MessageExt message : result.getMsgFoundList()) {
        check(message);
        String receipt = message.getProperty(MessageConst.PROPERTY_POP_CK);
        String[] words = ExtraInfoUtil.split(receipt);
        AckMessageRequestHeader ack = new AckMessageRequestHeader();
        ack.setConsumerGroup(topic);
        ack.setTopic(topic);
        ack.setQueueId(ExtraInfoUtil.getQueueId(words));
        ack.setOffset(ExtraInfoUtil.getQueueOffset(words));
        ack.setExtraInfo(receipt);
        try {
          api.ackMessageAsync(broker, PATIENCE_MS, this, ack);
        } catch (Exception error) {
          fail(error);
        }
      }
    }

    @Override
    public void onSuccess(AckResult result) {
      require(result.getStatus() == AckStatus.OK, "an ack was refused");
      if (unanswered.decrementAndGet() == 0) {
        pop();
      }
    }

    @Override
    public void onException(Throwable error) {
      fail(error);
    }
  }
}
