import java.lang.reflect.Method;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Collectors;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.client.consumer.DefaultMQPullConsumer;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.PullResult;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** Every kind of consumer. */
final class Consuming {
    static final Map<String, Scenario.Body> SCENARIOS = Map.of(
        "push-tags", Consuming::pushWithTags,
        "lite-pull", Consuming::litePull,
        "manual-pull", Consuming::manualPull,
        "broadcast", Consuming::broadcast,
        "take-over", Consuming::shareAndTakeOver,
        "reset", Consuming::resetWhileRunning);

    private Consuming() {}

    private static void pushWithTags(Scenario s) throws Exception {
        s.createTopic(2);
        List<MessageExt> received = Scenario.collect(s.pushConsumer("t0 || t2"));
        for (int number = 0; number < 9; number++) {
            Message message = s.message(String.valueOf(number));
            message.setTags("t" + number % 3);
            s.send(message, number % 2);
        }
        Scenario.await("six messages", () -> received.size() == 6);
        Scenario.expect(List.of(0, 2, 3, 5, 6, 8), Scenario.sortedNumbers(received));
        received.forEach(s::observe);
    }

    private static void litePull(Scenario s) throws Exception {
        s.createTopic(2);
        s.sendNumbers(0, 10, 2);
        DefaultLitePullConsumer consumer = s.configure(new DefaultLitePullConsumer(s.group));
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.setAutoCommit(false);
        consumer.subscribe(s.topic, "*");
        consumer.start();
        List<MessageExt> received = new ArrayList<>();
        Scenario.await("ten messages", () -> received.addAll(consumer.poll(100)) && received.size() == 10);
        Scenario.expect(Scenario.range(0, 10), Scenario.sortedNumbers(received));
        received.forEach(s::observe);
        consumer.commitSync();
        consumer.shutdown();

        DefaultMQPullConsumer inspector = inspector(s);
        Scenario.await("the commits", () -> committed(inspector, s, 2) == 10);
    }

    private static void manualPull(Scenario s) throws Exception {
        s.createTopic(2);
        s.sendNumbers(0, 10, 2);
        DefaultMQPullConsumer consumer = inspector(s);
        Scenario.expect(Set.of(s.queue(0), s.queue(1)), consumer.fetchSubscribeMessageQueues(s.topic));
        MessageQueue queue = s.queue(1);
        Scenario.await("the messages", () -> consumer.maxOffset(queue) == 5);
        for (long offset : new long[] {0, 3, 5, 9}) {
            PullResult result = consumer.pull(queue, "*", offset, 3);
            s.observe(result);
        }
        Scenario.expect(List.of(3, 5), Scenario.sortedNumbers(consumer.pullBlockIfNotFound(queue, "*", 1, 2).getMsgFoundList()));
        s.observe(List.of(consumer.minOffset(queue), consumer.searchOffset(queue, 0), consumer.searchOffset(queue, Long.MAX_VALUE)));
        consumer.updateConsumeOffset(queue, 4);
        consumer.getOffsetStore().persist(queue);
        DefaultMQPullConsumer successor = inspector(s);
        Scenario.await("the commit", () -> successor.fetchConsumeOffset(queue, true) == 4);
    }

    private static void broadcast(Scenario s) throws Exception {
        s.createTopic(4);
        List<List<MessageExt>> received = new ArrayList<>();
        for (int member = 0; member < 2; member++) {
            DefaultMQPushConsumer consumer = s.pushConsumer("*");
            // The enum moved to another package in 5.0.
            Class<?> model = DefaultMQPushConsumer.class.getMethod("getMessageModel").getReturnType();
            Method setModel = DefaultMQPushConsumer.class.getMethod("setMessageModel", model);
            setModel.invoke(consumer, model.getField("BROADCASTING").get(null));
            received.add(Scenario.collect(consumer));
        }
        s.sendNumbers(0, 12, 4);
        for (List<MessageExt> messages : received) {
            Scenario.await("every message", () -> messages.size() == 12);
            Scenario.expect(Scenario.range(0, 12), Scenario.sortedNumbers(messages));
        }
    }

    private static void shareAndTakeOver(Scenario s) throws Exception {
        s.createTopic(4);
        DefaultMQPushConsumer stayer = s.pushConsumer("*");
        DefaultMQPushConsumer leaver = s.pushConsumer("*");
        List<MessageExt> stayed = Scenario.collect(stayer);
        List<MessageExt> left = Scenario.collect(leaver);
        Scenario.await("an even split", () -> queuesOf(stayer, s).size() == 2 && queuesOf(leaver, s).size() == 2);
        s.sendNumbers(0, 40, 4);
        Scenario.await("forty messages", () -> stayed.size() == 20 && left.size() == 20);
        Scenario.expect(queuesOf(leaver, s), left.stream().map(MessageExt::getQueueId).collect(Collectors.toSet()));

        DefaultMQPullConsumer inspector = inspector(s);
        Scenario.await("the commits", () -> committed(inspector, s, 4) == 40);
        leaver.shutdown();
        s.sendNumbers(40, 80, 4);
        Scenario.await("the take-over", () -> stayed.size() >= 60);
        stayed.addAll(left);
        Scenario.expect(Scenario.range(0, 80), Scenario.sortedNumbers(stayed));
    }

    private static void resetWhileRunning(Scenario s) throws Exception {
        s.createTopic(2);
        s.sendNumbers(0, 6, 2);
        List<MessageExt> received = Scenario.collect(s.pushConsumer("*"));
        Scenario.await("six messages", () -> received.size() == 6);
        Scenario.expect(Map.of(s.queue(0), 0L, s.queue(1), 0L),
            s.instance().getMQClientAPIImpl().invokeBrokerToResetOffset(s.broker, s.topic, s.group, 1, true, Scenario.TIMEOUT_MS));
        Scenario.await("the same six again", () -> received.size() >= 12);
        Scenario.expect(Scenario.range(0, 6), Scenario.sortedNumbers(received.subList(6, 12)));
    }

    static void beforeTheTopicExists(Scenario s) throws Exception {
        DefaultMQPushConsumer consumer = s.pushConsumer("*");
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_LAST_OFFSET);
        consumer.setPollNameServerInterval(Integer.getInteger("routePollMs"));
        List<MessageExt> received = Scenario.collect(consumer);
        Scenario.await("the consumer to join", () -> {
            try {
                return !s.instance().getMQClientAPIImpl().getConsumerIdListByGroup(s.broker, s.group, Scenario.TIMEOUT_MS).isEmpty();
            } catch (MQBrokerException noMembers) {
                return false;
            }
        });
        // Past the rebalance of its own joining.
        Thread.sleep(2000);
        s.producer.send(s.message("first"));
        Scenario.await("the first message", () -> received.size() == 1);
    }

    static Set<Integer> queuesOf(DefaultMQPushConsumer consumer, Scenario s) {
        return consumer.getDefaultMQPushConsumerImpl().getRebalanceImpl().getProcessQueueTable().keySet().stream()
            .filter(queue -> queue.getTopic().equals(s.topic)).map(MessageQueue::getQueueId).collect(Collectors.toSet());
    }

    /** A manual consumer of the group that sends no heartbeats, and so takes no share of its queues. */
    static DefaultMQPullConsumer inspector(Scenario s) throws Exception {
        DefaultMQPullConsumer consumer = s.configure(new DefaultMQPullConsumer(s.group));
        consumer.start();
        MQClientManager.getInstance().getOrCreateMQClientInstance(consumer).unregisterConsumer(s.group);
        return consumer;
    }

    static long committed(DefaultMQPullConsumer inspector, Scenario s, int queues) throws Exception {
        long total = 0;
        for (int id = 0; id < queues; id++) {
            total += inspector.fetchConsumeOffset(s.queue(id), true);
        }
        return total;
    }
}
