import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Map;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;

/** Usage: Tools online NAMESRV, or Tools dashboard NAMESRV BROKER HALF_ID */
final class Tools {
    private static final int TIMEOUT_MS = 20_000;

    private Tools() {}

    public static void main(String[] args) throws Exception {
        System.setProperty("rocketmq.namesrv.addr", args[1]);
        if (args[0].equals("online")) {
            stayOnline();
        } else {
            askAsTheDashboard(args[2], args[3]);
            Runtime.getRuntime().halt(0);
        }
    }

    /** Clients for mqadmin to ask about. */
    private static void stayOnline() throws Exception {
        DefaultMQProducer producer = new DefaultMQProducer("shop");
        DefaultMQPushConsumer consumer = new DefaultMQPushConsumer("billing");
        producer.setInstanceName("online");
        consumer.setInstanceName("online");
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.subscribe("orders", "paid");
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            messages.forEach(message -> System.out.println("consumed " + new String(message.getBody(), UTF_8)));
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        System.out.println("online as " + consumer.buildMQClientId());
        producer.start();
        consumer.start();
    }

    /** The Dashboard and the exporter are in no registry. These are their calls that no mqadmin command makes. */
    private static void askAsTheDashboard(String broker, String halfId) throws Exception {
        DefaultMQAdminExt admin = new DefaultMQAdminExt(TIMEOUT_MS);
        admin.setVipChannelEnabled(true);
        admin.start();
        TopicConfig topic = admin.getAllTopicConfig(broker, TIMEOUT_MS).getTopicConfigTable().get("orders");
        System.out.println("topic orders has " + topic.getReadQueueNums() + " queues and attributes " + topic.getAttributes());
        System.out.println("group billing may consume: "
            + admin.getAllSubscriptionGroup(broker, TIMEOUT_MS).getSubscriptionGroupTable().get("billing").isConsumeEnable());
        System.out.println("TBW102 is a system topic: "
            + !admin.getUserTopicConfig(broker, false, TIMEOUT_MS).getTopicConfigTable().containsKey("TBW102"));
        System.out.println("orders got " + admin.viewBrokerStatsData(broker, "TOPIC_PUT_NUMS", "orders").getStatsDay().getSum() + " messages");
        System.out.println("shop has " + admin.getAllProducerInfo(broker).getData().get("shop").size() + " producers");
        System.out.println("the exporter read " + parseAsTheExporter(admin.fetchBrokerRuntimeStats(broker).getTable()) + " messages put");
        System.out.println("rechecked: " + admin.resumeCheckHalfMessage("orders", halfId));
    }

    /** It throws if a key is missing or has another form. */
    private static long parseAsTheExporter(Map<String, String> table) {
        String integers = "msgPutTotalYesterdayMorning msgPutTotalTodayMorning msgGetTotalYesterdayMorning msgGetTotalTodayMorning"
            + " msgGetTotalTodayNow bootTimestamp brokerVersion earliestMessageTimeStamp startAcceptSendRequestTimeStamp"
            + " commitLogMinOffset commitLogMaxOffset dispatchMaxBuffer dispatchBehindBytes pageCacheLockTimeMills"
            + " getMessageEntireTimeMax putMessageEntireTimeMax putMessageTimesTotal putMessageSizeTotal remainTransientStoreBufferNumbs";
        for (String key : integers.split(" ")) {
            Long.parseLong(table.get(key));
        }
        for (String pool : "send pull query".split(" ")) {
            for (String figure : "Size Capacity HeadWaitTimeMills".split(" ")) {
                Long.parseLong(table.get(pool + "ThreadPoolQueue" + figure));
            }
        }
        for (String key : "commitLogDiskRatio consumeQueueDiskRatio putMessageAverageSize".split(" ")) {
            Double.parseDouble(table.get(key));
        }
        for (String key : "putTps getFoundTps getMissTps getTotalTps getTransferredTps getTransferedTps".split(" ")) {
            Double.parseDouble(table.get(key).split(" ")[2]);
        }
        String size = "[0-9.]+ ([KMGTP]i)?B";
        if (!table.get("commitLogDirCapacity").matches("Total : " + size + ", Free : " + size + "\\.")
            || !table.get("remainHowManyDataToFlush").matches(size) || !table.get("putMessageDistributeTime").equals("null")) {
            throw new IllegalArgumentException(table.toString());
        }
        return Long.parseLong(table.get("msgPutTotalTodayNow"));
    }
}
