import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageExt;

/** Messages that are delivered later: delays, retries, dead letters and transactions. */
final class Holding {
    static final Map<String, Scenario.Body> SCENARIOS = Map.of(
        "delays", Holding::delays,
        "retries", Holding::retriesThenDeadLetter,
        "orderly-give-up", Holding::orderlyGivesUp,
        "transactions", Holding::transactions);

    private Holding() {}

    private static void delays(Scenario s) throws Exception {
        s.createTopic(4);
        long sent = System.currentTimeMillis();
        List<String> names = List.of("DELAY", "TIMER_DELAY_SEC", "TIMER_DELAY_MS", "TIMER_DELIVER_MS");
        List<Long> values = List.of(2L, 2L, 2000L, sent + 8000);
        for (int id = 0; id < 4; id++) {
            Message message = s.message(names.get(id));
            MessageAccessor.putProperty(message, names.get(id), values.get(id).toString());
            s.send(message, id);
        }
        List<MessageExt> received = Scenario.collect(s.pushConsumer("*"));
        Scenario.await("four messages", () -> received.size() == 4);
        for (MessageExt message : received) {
            // Java rounds its timers down to the second.
            Scenario.expect(true, message.getStoreTimestamp() >= sent + 1000);
            s.observe(message);
        }
    }

    private static void retriesThenDeadLetter(Scenario s) throws Exception {
        s.createTopic(1);
        List<MessageExt> attempts = new CopyOnWriteArrayList<>();
        DefaultMQPushConsumer consumer = s.pushConsumer("*");
        consumer.setMaxReconsumeTimes(2);
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            attempts.addAll(messages);
            return ConsumeConcurrentlyStatus.RECONSUME_LATER;
        });
        consumer.start();
        Message message = s.message("poison ".repeat(1000));
        message.setTags("tag");
        String id = s.send(message, 0).getMsgId();

        MessageExt dead = s.firstOf("%DLQ%" + s.group);
        Scenario.expect(List.of(0, 1, 2), attempts.stream().map(MessageExt::getReconsumeTimes).toList());
        Scenario.expect(List.of(id, id), List.of(attempts.get(2).getMsgId(), dead.getMsgId()));
        attempts.forEach(s::observe);
        s.observe(dead);
    }

    private static void orderlyGivesUp(Scenario s) throws Exception {
        s.createTopic(1);
        s.sendNumbers(0, 2, 1);
        List<String> attempts = new CopyOnWriteArrayList<>();
        DefaultMQPushConsumer consumer = s.pushConsumer("*");
        consumer.setMaxReconsumeTimes(1);
        consumer.setSuspendCurrentQueueTimeMillis(10);
        consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
            String body = Scenario.body(messages.get(0));
            attempts.add(body);
            return body.equals("0") ? ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT : ConsumeOrderlyStatus.SUCCESS;
        });
        consumer.start();
        s.observe(s.firstOf("%DLQ%" + s.group));
        Scenario.await("the next message", () -> attempts.contains("1"));
        Scenario.expect(List.of("0", "0", "1"), attempts);
    }

    private static void transactions(Scenario s) throws Exception {
        s.createTopic(1);
        Map<String, MessageExt> checked = new ConcurrentHashMap<>();
        TransactionMQProducer producer = s.configure(new TransactionMQProducer(s.topic + "-deciders"));
        producer.setSendMsgTimeout(Scenario.TIMEOUT_MS);
        producer.setHeartbeatBrokerInterval(500);
        producer.setTransactionListener(new TransactionListener() {
            @Override
            public LocalTransactionState executeLocalTransaction(Message message, Object state) {
                return (LocalTransactionState) state;
            }

            @Override
            public LocalTransactionState checkLocalTransaction(MessageExt message) {
                checked.put(Scenario.body(message), message);
                return Scenario.body(message).contains("commit") ? LocalTransactionState.COMMIT_MESSAGE : LocalTransactionState.ROLLBACK_MESSAGE;
            }
        });
        producer.start();
        List<MessageExt> received = Scenario.collect(s.pushConsumer("*"));
        producer.sendMessageInTransaction(s.message("rollback"), LocalTransactionState.ROLLBACK_MESSAGE);
        producer.sendMessageInTransaction(s.message("commit"), LocalTransactionState.COMMIT_MESSAGE);
        Scenario.await("the commit", () -> !received.isEmpty());
        producer.sendMessageInTransaction(s.message("late rollback"), LocalTransactionState.UNKNOW);
        String id = producer.sendMessageInTransaction(s.message("late commit"), LocalTransactionState.UNKNOW).getMsgId();

        Scenario.await("the checks", () -> received.size() >= 2 && checked.containsKey("late rollback"));
        Scenario.expect(List.of(s.topic, id), List.of(checked.get("late commit").getTopic(), checked.get("late commit").getTransactionId()));
        // Java delivers a transaction twice if it checks again before it has noted the answer.
        Scenario.expect(List.of("commit", "late commit"), received.stream().map(Scenario::body).distinct().toList());
        received.subList(0, 2).forEach(s::observe);
    }
}
