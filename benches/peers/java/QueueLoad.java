import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CountDownLatch;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;

/**
 * QueueLoad NAMESERVER RECORDS SIZE BATCH QUEUES WORKERS: fills a new RocketMQ topic. If there are
 * workers, they then POP and acknowledge it all, and the rate of the second half is printed.
 */
public final class QueueLoad {
  private static final int PATIENCE_MS = 60_000;

  private QueueLoad() {}

  public static void main(String[] words) throws Exception {
    String topic = "t" + System.nanoTime();
    int records = Integer.parseInt(words[1]);
    int batch = Integer.parseInt(words[3]);
    int workers = Integer.parseInt(words[5]);
    DefaultMQProducer producer = new DefaultMQProducer(topic);
    producer.setNamesrvAddr(words[0]);
    producer.setDefaultTopicQueueNums(Integer.parseInt(words[4]));
    producer.setSendMsgTimeout(PATIENCE_MS);
    producer.start();
    byte[] value = new byte[Integer.parseInt(words[2])];
    for (int sent = 0; sent < records; sent += batch) {
      List<Message> messages = new ArrayList<>();
      while (messages.size() < batch) {
        messages.add(new Message(topic, value));
      }
      if (producer.send(messages).getSendStatus() != SendStatus.SEND_OK) {
        throw new IllegalStateException("a batch was not flushed");
      }
    }
    if (workers > 0) {
      System.out.println(drain(words[0], topic, records, batch, workers));
    }
    System.exit(0);
  }

  private static double drain(String server, String topic, int records, int batch, int workers)
      throws Exception {
    CountDownLatch half = new CountDownLatch(records / 2);
    CountDownLatch all = new CountDownLatch(records);
    DefaultMQPushConsumer consumer = new DefaultMQPushConsumer(topic);
    consumer.setNamesrvAddr(server);
    consumer.subscribe(topic, "*");
    consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
    // The broker then assigns, and its default request mode is POP.
    consumer.setClientRebalance(false);
    consumer.setPopBatchNums(batch);
    consumer.setConsumeMessageBatchMaxSize(batch);
    consumer.setPopThresholdForQueue(1024);
    consumer.setConsumeThreadMin(workers);
    consumer.setConsumeThreadMax(workers);
    MessageListenerConcurrently count =
        (messages, context) -> {
          for (int left = messages.size(); left > 0; left--) {
            half.countDown();
            all.countDown();
          }
          return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        };
    consumer.registerMessageListener(count);
    consumer.start();
    half.await();
    long began = System.nanoTime();
    all.await();
    return records / 2 * 1e9 / (System.nanoTime() - began);
  }
}
