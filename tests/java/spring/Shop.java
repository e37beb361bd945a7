package shop;

import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.spring.annotation.ConsumeMode;
import org.apache.rocketmq.spring.annotation.RocketMQMessageListener;
import org.apache.rocketmq.spring.annotation.RocketMQTransactionListener;
import org.apache.rocketmq.spring.annotation.SelectorType;
import org.apache.rocketmq.spring.core.RocketMQListener;
import org.apache.rocketmq.spring.core.RocketMQLocalTransactionListener;
import org.apache.rocketmq.spring.core.RocketMQLocalTransactionState;
import org.apache.rocketmq.spring.core.RocketMQTemplate;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.messaging.Message;
import org.springframework.messaging.support.MessageBuilder;
import org.springframework.stereotype.Component;

/**
 * A Spring Boot application that prints what its listeners get. Usage: shop.Shop NAMESRV
 *
 * <p>It leaves out request-reply, which in this starter reports a timeout at once, on Apache's broker too.
 */
@SpringBootApplication
public class Shop {
    private static final BlockingQueue<String> SEEN = new LinkedBlockingQueue<>();

    public static void main(String[] args) {
        try {
            run(SpringApplication.run(Shop.class, "--rocketmq.name-server=" + args[0], "--rocketmq.producer.group=shop",
                "--rocketmq.producer.send-message-timeout=20000").getBean(RocketMQTemplate.class));
            Runtime.getRuntime().halt(0);
        } catch (InterruptedException | RuntimeException failure) {
            failure.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    private static void run(RocketMQTemplate template) throws InterruptedException {
        template.syncSend("plain:tag", "sync");
        template.sendOneWay("plain", "oneway");
        template.syncSend("plain", List.of(message("batch 1"), message("batch 2")));
        template.syncSend("plain", message("delayed"), 20_000, 1);
        template.syncSendDelayTimeSeconds("plain", "timer", 2);
        template.syncSend("plain", "fails once");
        template.sendMessageInTransaction("plain", message("rolled back"), RocketMQLocalTransactionState.ROLLBACK);
        template.sendMessageInTransaction("plain", message("committed"), RocketMQLocalTransactionState.COMMIT);
        for (int step = 0; step < 3; step++) {
            template.syncSendOrderly("ordered", "step " + step, "order 7");
            template.syncSend("selected", MessageBuilder.withPayload("price " + step).setHeader("price", step).build());
        }
        for (int count = 0; count < 12; count++) {
            System.out.println("saw " + SEEN.poll(100, TimeUnit.SECONDS).strip());
        }
    }

    private static Message<String> message(String text) {
        return MessageBuilder.withPayload(text).build();
    }

    @Component
    @RocketMQMessageListener(topic = "plain", consumerGroup = "plain")
    static class Plain implements RocketMQListener<MessageExt> {
        @Override
        public void onMessage(MessageExt message) {
            String body = new String(message.getBody());
            if (body.equals("fails once") && message.getReconsumeTimes() == 0) {
                throw new IllegalStateException("as planned");
            }
            SEEN.add(body + " tag=" + message.getTags() + " retries=" + message.getReconsumeTimes());
        }
    }

    @Component
    @RocketMQMessageListener(topic = "ordered", consumerGroup = "ordered", consumeMode = ConsumeMode.ORDERLY)
    static class Ordered implements RocketMQListener<String> {
        private int count;

        @Override
        public void onMessage(String step) {
            SEEN.add(step + " as number " + count++);
        }
    }

    @Component
    @RocketMQMessageListener(topic = "selected", consumerGroup = "selected", selectorType = SelectorType.SQL92, selectorExpression = "price > 1")
    static class Selected implements RocketMQListener<String> {
        @Override
        public void onMessage(String price) {
            SEEN.add(price);
        }
    }

    @RocketMQTransactionListener
    @SuppressWarnings("rawtypes") // The starter's interface has them.
    static class Decider implements RocketMQLocalTransactionListener {
        @Override
        public RocketMQLocalTransactionState executeLocalTransaction(Message message, Object state) {
            return (RocketMQLocalTransactionState) state;
        }

        @Override
        public RocketMQLocalTransactionState checkLocalTransaction(Message message) {
            return RocketMQLocalTransactionState.UNKNOWN;
        }
    }
}
