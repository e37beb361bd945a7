import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageClientExt;
import org.apache.rocketmq.common.message.MessageExt;

/** Every way to send. */
final class Sending {
    static final Map<String, Scenario.Body> SCENARIOS =
        Map.of("send-modes", Sending::everyMode, "auto-creation", Sending::autoCreation);

    private Sending() {}

    private static void everyMode(Scenario s) throws Exception {
        s.createTopic(6);
        Message rich = new Message(s.topic, "tag", "key1 key2", 5, "sync".getBytes(), true);
        rich.putUserProperty("note", "\"quoted\" \\ 中文");
        SendResult sync = s.send(rich, 0);
        Scenario.expect(SendStatus.SEND_OK, sync.getSendStatus());
        Scenario.expect(sync.getMsgId(), sync.getTransactionId());
        s.observe(List.of(sync.getQueueOffset(), sync.getMessageQueue(), sync.getRegionId(), sync.isTraceOn()));

        CompletableFuture<SendResult> async = new CompletableFuture<>();
        s.producer.send(s.message("async"), s.queue(1), new SendCallback() {
            @Override
            public void onSuccess(SendResult result) {
                async.complete(result);
            }

            @Override
            public void onException(Throwable failure) {
                async.completeExceptionally(failure);
            }
        });
        Scenario.expect(SendStatus.SEND_OK, async.get().getSendStatus());
        s.producer.sendOneway(s.message("oneway"), s.queue(2));
        for (int step = 0; step < 3; step++) {
            s.producer.send(s.message("selected " + step), (queues, message, order) -> queues.get((int) order), 3);
        }
        SendResult batch = s.producer.send(List.of(s.message("batch 0"), s.message("batch 1")), s.queue(4));
        // The client compresses a body of 4 KiB or more.
        s.send(s.message("compressed ".repeat(10_000)), 5);

        List<MessageExt> received = Scenario.collect(s.pushConsumer("*"));
        Scenario.await("nine messages", () -> received.size() == 9);
        List<String> batchIds = new ArrayList<>(List.of("", ""));
        for (MessageExt message : received) {
            s.observe(message);
            String offsetId = ((MessageClientExt) message).getOffsetMsgId();
            switch (message.getQueueId()) {
                case 0 -> Scenario.expect(List.of(sync.getMsgId(), sync.getOffsetMsgId()), List.of(message.getMsgId(), offsetId));
                case 3 -> Scenario.expect("selected " + message.getQueueOffset(), Scenario.body(message));
                case 4 -> batchIds.set((int) message.getQueueOffset(), offsetId);
                case 5 -> Scenario.expect("compressed ".repeat(10_000), Scenario.body(message));
                default -> Scenario.expect(message.getQueueId() == 1 ? "async" : "oneway", Scenario.body(message));
            }
        }
        Scenario.expect(batch.getOffsetMsgId(), String.join(",", batchIds));
    }

    private static void autoCreation(Scenario s) throws Exception {
        for (int number = 0; number < 8; number++) {
            s.producer.send(s.message(String.valueOf(number)));
        }
        List<MessageExt> received = Scenario.collect(s.pushConsumer("*"));
        Scenario.await("eight messages", () -> received.size() == 8);
        Scenario.expect(Scenario.range(0, 8), Scenario.sortedNumbers(received));
        s.observe(s.producer.fetchPublishMessageQueues(s.topic).size() + " queues");
    }
}
