import java.util.List;
import java.util.Map;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.MessageSelector;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/** Selectors, queries, traces and replies: ways to get at one message among many. */
final class Finding {
    static final Map<String, Scenario.Body> SCENARIOS = Map.of(
        "selector", Finding::selector,
        "queries", Finding::queries,
        "trace", Finding::trace,
        "request-reply", Finding::requestReply);

    private Finding() {}

    private static void selector(Scenario s) throws Exception {
        s.createTopic(2);
        DefaultMQPushConsumer broken = s.configure(new DefaultMQPushConsumer(s.group + "-broken"));
        broken.subscribe(s.topic, MessageSelector.bySql("n >"));
        try {
            Scenario.collect(broken);
            throw new AssertionError("a bad selector was accepted");
        } catch (MQClientException refused) {
            s.observe("refused with code " + refused.getResponseCode());
            broken.shutdown();
        }

        DefaultMQPushConsumer consumer = s.pushConsumer("*");
        consumer.subscribe(s.topic, MessageSelector.bySql("n BETWEEN 2 AND 8 AND TAGS = 'even'"));
        List<MessageExt> received = Scenario.collect(consumer);
        for (int number = 0; number < 10; number++) {
            Message message = s.message(String.valueOf(number));
            message.setTags(number % 2 == 0 ? "even" : "odd");
            message.putUserProperty("n", String.valueOf(number));
            s.send(message, number / 5);
        }
        Scenario.await("four messages", () -> received.size() == 4);
        Scenario.expect(List.of(2, 4, 6, 8), Scenario.sortedNumbers(received));
    }

    private static List<MessageExt> byKey(Scenario s, String topic, String key) throws InterruptedException {
        try {
            return s.producer.queryMessage(topic, key, 32, 0, Long.MAX_VALUE).getMessageList();
        } catch (MQClientException none) {
            return List.of();
        }
    }

    private static void queries(Scenario s) throws Exception {
        s.createTopic(2);
        SendResult last = null;
        for (int number = 0; number < 4; number++) {
            Message message = s.message(String.valueOf(number));
            message.setKeys(List.of("shared", "own" + number));
            last = s.send(message, number % 2);
        }
        Scenario.await("the index", () -> byKey(s, s.topic, "shared").size() == 4);
        Scenario.expect(List.of(2), Scenario.sortedNumbers(byKey(s, s.topic, "own2")));
        Scenario.expect(List.of(), byKey(s, s.topic, "own"));
        s.observe(s.instance().getMQAdminImpl().queryMessageByUniqKey(s.topic, last.getMsgId()));
        Scenario.expect("3", Scenario.body(Consuming.inspector(s).viewMessage(s.topic, last.getOffsetMsgId())));
    }

    private static void trace(Scenario s) throws Exception {
        s.createTopic(1);
        DefaultMQProducer producer = s.configure(new DefaultMQProducer(s.topic + "-traced", true, null));
        producer.setSendMsgTimeout(Scenario.TIMEOUT_MS);
        producer.start();
        String id = producer.send(s.message("traced")).getMsgId();
        Scenario.await("the trace", () -> !byKey(s, "RMQ_SYS_TRACE_TOPIC", id).isEmpty());
        String[] fields = Scenario.body(byKey(s, "RMQ_SYS_TRACE_TOPIC", id).get(0)).split("\u0001");
        s.observe(List.of(fields[0], fields[2], fields[3], fields[4]));
    }

    private static void requestReply(Scenario s) throws Exception {
        s.createTopic(1);
        DefaultMQPushConsumer responder = s.pushConsumer("*");
        DefaultMQProducer replier = s.configure(new DefaultMQProducer(s.topic + "-repliers"));
        replier.start();
        responder.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            try {
                replier.send(MessageUtil.createReplyMessage(messages.get(0), ("re: " + Scenario.body(messages.get(0))).getBytes()), 20_000);
                return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
            } catch (Exception failure) {
                return ConsumeConcurrentlyStatus.RECONSUME_LATER;
            }
        });
        responder.start();
        DefaultMQProducer requester = s.configure(new DefaultMQProducer(s.topic + "-requesters"));
        requester.start();
        Message reply = requester.request(s.message("ping"), 100_000);
        Scenario.expect("re: ping", Scenario.body(reply));
        s.observe(reply.getTopic() + " " + reply.getProperties().keySet().stream().sorted().toList());
    }
}
