import java.util.Map;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicIntegerArray;
import java.util.concurrent.atomic.AtomicReference;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.IntStream;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.remoting.exception.RemotingException;

/** Orders whose steps are consumed in sequence while a second consumer joins, and the broker perhaps dies. */
final class Ordering {
    static final Map<String, Scenario.Body> SCENARIOS = Map.of("ordering", s -> new Ordering(s).run());
    private static final int ORDERS = 8;

    private final Scenario s;
    private final AtomicIntegerArray nextStep = new AtomicIntegerArray(ORDERS);
    private final Set<Integer> inHand = ConcurrentHashMap.newKeySet();
    private final Set<String> workers = ConcurrentHashMap.newKeySet();
    private final AtomicReference<String> violation = new AtomicReference<>();
    private int steps;

    private Ordering(Scenario scenario) {
        s = scenario;
    }

    private void run() throws Exception {
        s.createTopic(4);
        startConsumer("first");
        sendStepsUntil(() -> workers.size() == 1);
        startConsumer("second");
        sendStepsUntil(() -> workers.size() == 2);
        // The test that runs this scenario alone kills the broker when it reads this line.
        System.out.println("halfway");
        int end = steps + 40;
        sendStepsUntil(() -> steps >= end);
        Scenario.await("every step", () -> IntStream.range(0, ORDERS).allMatch(order -> nextStep.get(order) == steps));
        Scenario.expect(null, violation.get());
    }

    private void sendStepsUntil(Callable<Boolean> done) throws Exception {
        Scenario.await("the consumers", () -> {
            for (int order = 0; order < ORDERS; order++) {
                int id = order;
                Scenario.await("the broker", () -> trySend(id));
            }
            steps++;
            return done.call();
        });
    }

    private boolean trySend(int order) throws Exception {
        try {
            s.producer.send(s.message(order + " " + steps), (queues, message, id) -> queues.get((int) id % queues.size()), order, 3000);
            return true;
        } catch (MQClientException | RemotingException brokerIsDown) {
            return false;
        }
    }

    private void startConsumer(String name) throws MQClientException {
        DefaultMQPushConsumer consumer = s.pushConsumer("*");
        consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
            String[] parts = Scenario.body(messages.get(0)).split(" ");
            int order = Integer.parseInt(parts[0]);
            int step = Integer.parseInt(parts[1]);
            // Delivery is at least once, so a step may come again. It may never come early, or to both.
            if (!inHand.add(order) || step > nextStep.get(order)) {
                violation.compareAndSet(null, name + " got step " + step + " of order " + order + " out of turn");
            }
            nextStep.accumulateAndGet(order, step + 1, Math::max);
            workers.add(name);
            LockSupport.parkNanos(1_000_000);
            inHand.remove(order);
            return ConsumeOrderlyStatus.SUCCESS;
        });
        consumer.start();
    }
}
