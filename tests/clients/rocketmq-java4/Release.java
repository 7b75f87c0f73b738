// What release 4 lacks, or keeps elsewhere than release 5.

import java.util.Map;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.protocol.heartbeat.MessageModel;
import org.apache.rocketmq.remoting.RPCHook;

class Release {
    static void broadcast(DefaultMQPushConsumer consumer) {
        consumer.setMessageModel(MessageModel.BROADCASTING);
    }

    static void pop(DefaultMQPushConsumer consumer) {
        throw new UnsupportedOperationException("POP");
    }

    /** It has no call for this, but passes the property on. */
    static void deliverAt(Message message, long timeMs) {
        message.putUserProperty("TIMER_DELIVER_MS", String.valueOf(timeMs));
    }

    static String recallHandle(SendResult result) {
        return null;
    }

    static Map<String, ?> recall(DefaultMQProducer producer, String topic, String handle) {
        throw new UnsupportedOperationException("recall");
    }

    static Map<String, ?> mqadmin(String arguments, RPCHook signer) {
        throw new UnsupportedOperationException("mqadmin");
    }
}
