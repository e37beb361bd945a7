//! Scenarios in raw frames. Each runs on two shards, and all run against Apache's broker too.

use hypergol_remoting::fields::ShortKeys;
use hypergol_remoting::{Format, batch};

use crate::support::*;

on_both_brokers! {
    a_message_comes_back_as_sent_in_both_header_formats,
    a_batch_becomes_consecutive_messages,
    pulls_outside_the_queue_say_where_it_is,
    a_long_poll_is_woken_by_a_send,
    tags_filter_inline_and_by_heartbeat,
    offsets_are_committed_by_request_and_by_pull,
    offsets_are_found_by_time,
    a_send_creates_its_topic_from_the_template,
    read_and_write_counts_are_separate,
    members_are_listed_and_told_of_changes,
    bad_requests_get_rocketmqs_codes,
}

fn a_message_comes_back_as_sent_in_both_header_formats(at: &Endpoints) {
    let mut client = at.with_topic("round-trip", 2);
    for (queue_id, format) in [(0, Format::Json), (1, Format::Binary)] {
        client.format = format;
        let properties = "UNIQ_KEY\x01ABC\x02TAGS\x01t\x02note\x01\"中\\😀\n\x02POP_CK\x01x\x02";
        let fields = SendMessage {
            flag: 7,
            sys_flag: 0x301,
            reconsume_times: Some(2),
            ..message("round-trip", queue_id, properties)
        };
        let sent = client.ask(request::SEND_MESSAGE_V2, &ShortKeys(fields), b"\0not really zlib\xff").ok();
        assert_eq!((sent.number("queueId"), sent.number("queueOffset")), (queue_id.into(), 0));
        assert_eq!(
            ["transactionId", "MSG_REGION", "TRACE_ON"].map(|key| &*sent.fields[key]),
            ["ABC", "DefaultRegion", "true"]
        );

        client.await_end("round-trip", queue_id, 1);
        let [found] = &client.read_queue("round-trip", queue_id)[..] else { panic!("one message") };
        assert_eq!(
            (&found.body[..], found.flag, &*found.topic),
            (&b"\0not really zlib\xff"[..], 7, "round-trip")
        );
        assert_eq!(
            (found.origin.sys_flag, found.origin.born_ms, found.origin.reconsume_times),
            (0x301, fields.born_ms, 2)
        );
        assert_eq!(found.origin.born_host.to_string(), client.socket().local_addr().unwrap().to_string());
        assert_eq!(
            (found.origin.store_host.to_string(), &found.offset_id),
            (at.broker.clone(), &sent.fields["msgId"])
        );
        let expected = [
            ("CLUSTER", "DefaultCluster"),
            ("MSG_REGION", "DefaultRegion"),
            ("TAGS", "t"),
            ("TRACE_ON", "true"),
            ("UNIQ_KEY", "ABC"),
            ("note", "\"中\\😀\n"),
        ];
        assert_eq!(
            found.properties.iter().map(|(name, value)| (&**name, &**value)).collect::<Vec<_>>(),
            expected
        );
    }
}

fn a_batch_becomes_consecutive_messages(at: &Endpoints) {
    let (mut client, mut body) = (at.with_topic("batches", 1), Vec::new());
    for (flag, text) in [(1, "one"), (2, "two"), (3, "three")] {
        batch::Entry { flag, body: text.as_bytes(), properties: format!("TAGS\x01{text}").as_bytes() }
            .encode(&mut body);
    }
    client.send(message("batches", 0, ""), "single").ok();
    // The C++ client sends a batch under the code of a single message.
    let fields = ShortKeys(SendMessage { batch: true, ..message("batches", 0, "WAIT\x01true") });
    let sent = client.ask(request::SEND_MESSAGE_V2, &fields, &body).ok();
    assert_eq!(sent.number("queueOffset"), 1);

    client.await_end("batches", 0, 4);
    let found = &client.read_queue("batches", 0)[1..];
    assert_eq!(
        found.iter().map(|message| &*message.offset_id).collect::<Vec<_>>().join(","),
        sent.fields["msgId"]
    );
    assert_eq!(
        found.iter().map(|message| (message.offset, message.flag)).collect::<Vec<_>>(),
        [(1, 1), (2, 2), (3, 3)]
    );
    assert_eq!(
        client.pull(PullMessage { subscription: Some("two"), ..pull("batches", 0, 0) }).bodies(),
        ["two"]
    );
}

fn pulls_outside_the_queue_say_where_it_is(at: &Endpoints) {
    let mut client = at.with_topic("bounds", 2);
    (0..3).for_each(|_| _ = client.send(message("bounds", 1, ""), "x").ok());
    client.await_end("bounds", 1, 3);
    for (queue_id, offset, code, remark, next, max) in [
        (0, 0, response::PULL_NOT_FOUND, "NO_MESSAGE_IN_QUEUE", 0, 0),
        (0, 5, response::PULL_OFFSET_MOVED, "NO_MESSAGE_IN_QUEUE", 0, 0),
        (1, -1, response::PULL_OFFSET_MOVED, "OFFSET_TOO_SMALL", 0, 3),
        (1, 1, response::SUCCESS, "FOUND", 3, 3),
        (1, 3, response::PULL_NOT_FOUND, "OFFSET_OVERFLOW_ONE", 3, 3),
        (1, i64::MAX, response::PULL_OFFSET_MOVED, "OFFSET_OVERFLOW_BADLY", 3, 3),
    ] {
        let reply = client.pull(pull("bounds", queue_id, offset));
        assert_eq!((reply.code, &*reply.remark), (code, remark));
        let numbers = ["nextBeginOffset", "minOffset", "maxOffset", "suggestWhichBrokerId"]
            .map(|field| reply.number(field));
        assert_eq!(numbers, [next, 0, max, 0], "{remark}");
    }
    assert_eq!(client.pull(PullMessage { max_messages: 2, ..pull("bounds", 1, 0) }).messages().len(), 2);
}

fn a_long_poll_is_woken_by_a_send(at: &Endpoints) {
    let (mut producer, mut consumer) = (at.with_topic("polls", 2), at.client());
    for queue_id in 0..2 {
        // A wait of an hour, so that only the send can end it.
        let fields = PullMessage {
            suspend_ms: Some(3_600_000),
            ..PullMessage::long_poll("readers", "polls", queue_id, 0)
        };
        consumer.start(request::LITE_PULL_MESSAGE, &fields, &[]).unwrap();
        assert_eq!(consumer.max_offset("polls", queue_id).unwrap(), 0);
        producer.send(message("polls", queue_id, ""), "awake").ok();
        assert_eq!(Reply::from(consumer.receive().unwrap()).ok().bodies(), ["awake"]);
    }
}

fn tags_filter_inline_and_by_heartbeat(at: &Endpoints) {
    let mut client = at.with_topic("tags", 1);
    for tag in ["a", "b", "", "c", "b"] {
        client.send(message("tags", 0, &format!("TAGS\x01{tag}")), format!("is {tag}")).ok();
    }
    client.await_end("tags", 0, 5);
    let matched = client.pull(PullMessage { subscription: Some("a || c"), ..pull("tags", 0, 0) });
    assert_eq!(
        (matched.bodies(), matched.number("nextBeginOffset")),
        (vec!["is a".into(), "is c".into()], 5)
    );
    let unmatched = client.pull(PullMessage { subscription: Some("z"), ..pull("tags", 0, 0) });
    assert_eq!((unmatched.code, unmatched.number("nextBeginOffset")), (response::PULL_RETRY_IMMEDIATELY, 5));

    client.ask(request::HEART_BEAT, &(), &heartbeat("one", "taggers", "tags", "b")).ok();
    let by_heartbeat =
        PullMessage { group: "taggers", sys_flag: 0, subscription: None, ..pull("tags", 0, 0) };
    assert_eq!(client.pull(by_heartbeat).bodies(), ["is b", "is b"]);
}

fn offsets_are_committed_by_request_and_by_pull(at: &Endpoints) {
    let mut client = at.with_topic("offsets", 2);
    assert_eq!(client.commit("strangers", "offsets", 0, 1).code, response::SUBSCRIPTION_GROUP_NOT_EXIST);
    for queue_id in 0..2 {
        (0..3).for_each(|_| _ = client.send(message("offsets", queue_id, ""), "x").ok());
        client.await_end("offsets", queue_id, 3);
        assert_eq!(client.committed("readers", "offsets", queue_id), None);
        let young =
            QueryConsumerOffset { group: "readers", topic: "offsets", queue_id, zero_if_not_found: None };
        assert_eq!(client.offset(request::QUERY_CONSUMER_OFFSET, &young).unwrap(), 0);

        let sys_flag = pull_flag::SUBSCRIPTION | pull_flag::COMMIT_OFFSET;
        client.pull(PullMessage { sys_flag, commit_offset: Some(2), ..pull("offsets", queue_id, 2) }).ok();
        eventually("the pull's commit shows", || client.committed("readers", "offsets", queue_id) == Some(2));
        client.commit("readers", "offsets", queue_id, 1).ok();
        assert_eq!(client.committed("readers", "offsets", queue_id), Some(1));
    }
    assert_eq!(client.commit("readers", "no-such-topic", 0, 1).code, response::TOPIC_NOT_EXIST);
    assert_eq!(client.committed("readers", "no-such-topic", 0), None);
    assert_eq!(client.max_offset("no-such-topic", 0).unwrap(), 0);
}

fn offsets_are_found_by_time(at: &Endpoints) {
    let mut client = at.with_topic("times", 1);
    let earliest = |client: &mut Client| {
        client
            .ask(request::GET_EARLIEST_MSG_STORETIME, &OfQueue { topic: "times", queue_id: 0 }, &[])
            .number("timestamp")
    };
    assert_eq!(earliest(&mut client), -1);
    for _ in 0..3 {
        client.send(message("times", 0, ""), "x").ok();
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    client.await_end("times", 0, 3);
    let times: Vec<i64> = client.read_queue("times", 0).iter().map(|message| message.store_ms).collect();
    assert_eq!((earliest(&mut client), client.min_offset("times", 0).unwrap()), (times[0], 0));
    for (time_ms, lower, upper) in [(0, 0, 0), (times[1], 1, 1), (times[1] + 1, 2, 1), (times[2] + 1, 3, 2)] {
        let found = [None, Some("UPPER")].map(|boundary| {
            let fields = SearchOffset { topic: "times", queue_id: 0, time_ms, boundary };
            client.offset(request::SEARCH_OFFSET_BY_TIMESTAMP, &fields).unwrap()
        });
        assert_eq!(found, [lower, upper]);
    }
}

fn a_send_creates_its_topic_from_the_template(at: &Endpoints) {
    let (mut client, mut namesrv) = (at.client(), at.namesrv_client());
    assert_eq!(namesrv.masters().unwrap(), [&*at.broker]);
    assert_eq!(namesrv.route(TEMPLATE_TOPIC).unwrap()[0].writable, 8);
    assert_eq!(client.pull(pull("created", 0, 0)).code, response::TOPIC_NOT_EXIST);
    let no_template = SendMessage { default_topic: Some(b"nothing"), ..message("created", 0, "") };
    assert_eq!(client.send(no_template, "x").code, response::TOPIC_NOT_EXIST);
    assert_eq!(namesrv.route("created").unwrap(), []);

    let sent =
        client.send(SendMessage { default_topic_queues: Some(99), ..message("created", -1, "") }, "x").ok();
    assert!((0..8).contains(&sent.number("queueId")));
    eventually("the topic has a route", || !namesrv.route("created").unwrap().is_empty());
    let share = &namesrv.route("created").unwrap()[0];
    assert_eq!((share.readable, share.writable, &share.address), (8, 8, &at.broker));
}

fn read_and_write_counts_are_separate(at: &Endpoints) {
    let (mut client, mut namesrv) = (at.with_topic("uneven", 1), at.namesrv_client());
    let fields = UpdateTopic {
        topic: "uneven",
        read_queues: 2,
        write_queues: 3,
        perm: 6,
        filter_type: Some("SINGLE_TAG"),
        ..UpdateTopic::default()
    };
    client.ask(request::UPDATE_AND_CREATE_TOPIC, &fields, &[]).ok();
    eventually("the route changes", || {
        namesrv.route("uneven").unwrap().iter().any(|share| (share.readable, share.writable) == (2, 3))
    });
    assert_eq!(
        [2, 3].map(|queue_id| client.send(message("uneven", queue_id, ""), "x").code),
        [0, response::INVALID_PARAMETER]
    );
    assert_eq!(
        [1, 2].map(|queue_id| client.pull(pull("uneven", queue_id, 0)).code),
        [response::PULL_NOT_FOUND, response::INVALID_PARAMETER]
    );
    client.ask(request::UPDATE_AND_CREATE_TOPIC, &UpdateTopic { perm: 2, ..fields }, &[]).ok();
    assert_eq!(client.pull(pull("uneven", 0, 0)).code, response::NO_PERMISSION);
}

fn members_are_listed_and_told_of_changes(at: &Endpoints) {
    let mut watcher = at.with_topic("members", 1);
    let mut members = || {
        let reply = watcher.ask(request::GET_CONSUMER_LIST_BY_GROUP, &OfGroup { group: "club" }, &[]);
        let list = serde_json::from_slice::<hypergol_remoting::bodies::ConsumerList>(&reply.body)
            .unwrap_or_default();
        (reply.code, list.consumer_id_list.len())
    };
    let join = |id: &str| {
        let mut client = at.client();
        client.start(request::HEART_BEAT, &(), &heartbeat(id, "club", "members", "*")).unwrap();
        let mut codes = [(); 2].map(|()| client.receive().unwrap().head.code);
        codes.sort_unstable();
        assert_eq!(codes, [response::SUCCESS, request::NOTIFY_CONSUMER_IDS_CHANGED]);
        client
    };
    assert_eq!(members(), (response::SYSTEM_ERROR, 0));
    let mut first = join("first");
    let mut expect_notice = || {
        let notice = first.receive().unwrap();
        assert!(notice.head.is_oneway() && notice.head.code == request::NOTIFY_CONSUMER_IDS_CHANGED);
        assert_eq!(notice.fields(), Ok(OfGroup { group: "club" }));
    };
    for leaves_politely in [true, false] {
        let mut second = join("second");
        expect_notice();
        assert_eq!(members(), (0, 2));
        if leaves_politely {
            let fields =
                UnregisterClient { client_id: "second", producer_group: None, consumer_group: Some("club") };
            second.ask(request::UNREGISTER_CLIENT, &fields, &[]).ok();
        } else {
            drop(second);
        }
        expect_notice();
        eventually("one member is left", || members() == (0, 1));
    }
    assert_eq!(watcher.pull(pull("%RETRY%club", 0, 0)).code, response::PULL_NOT_FOUND);
    assert_eq!(at.namesrv_client().route("%RETRY%newcomers").unwrap().len(), if at.is_java { 0 } else { 1 });
}

fn bad_requests_get_rocketmqs_codes(at: &Endpoints) {
    use response::*;

    let mut client = at.with_topic("strict", 1);
    let (long_name, big_properties) = ("t".repeat(128), format!("big\x01{}", "v".repeat(40_000)));
    let mut retry_batch = Vec::new();
    batch::Entry { flag: 0, body: b"x", properties: b"" }.encode(&mut retry_batch);
    client.create_topic("%RETRY%strict", 1).unwrap();
    for (fields, body, code, cause) in [
        (message("../etc", 0, ""), &b"x"[..], INVALID_PARAMETER, "has '.'"),
        (message(&long_name, 0, ""), b"x", INVALID_PARAMETER, "1 to 127 characters"),
        (message("SCHEDULE_TOPIC_XXXX", 0, ""), b"x", NO_PERMISSION, "system topic"),
        (message("strict", 1, ""), b"x", INVALID_PARAMETER, "queueId 1"),
        (message("strict", 0, ""), b"", SYSTEM_ERROR, "body is empty"),
        (message("strict", 0, ""), &vec![0; (4 << 20) + 1], MESSAGE_ILLEGAL, "4194305 bytes"),
        (message("strict", 0, &big_properties), b"x", MESSAGE_ILLEGAL, "properties have 40004 bytes"),
        (
            SendMessage { batch: true, ..message("%RETRY%strict", 0, "") },
            &retry_batch,
            MESSAGE_ILLEGAL,
            "no batches",
        ),
    ] {
        let reply = client.send(fields, body);
        assert_eq!(reply.code, code, "{cause}: {}", reply.remark);
        assert!(at.is_java || reply.remark.contains(cause), "{}", reply.remark);
    }
    assert_eq!(client.send(message("strict", 0, ""), vec![0; 4 << 20]).ok().number("queueOffset"), 0);
    for name in ["a b", TEMPLATE_TOPIC] {
        assert!(client.create_topic(name, 1).unwrap_err().to_string().contains("code 29"));
    }
    assert_eq!(client.ask(9999, &(), &[]).code, REQUEST_CODE_NOT_SUPPORTED);
    assert_eq!(at.namesrv_client().ask(9999, &(), &[]).code, REQUEST_CODE_NOT_SUPPORTED);
}

/// Java's send threads race, so it makes no such promise.
#[test]
fn pipelined_sends_keep_their_order_across_cores_and_an_auto_creation() {
    let broker = Broker::start();
    let mut client = broker.client();
    for number in 0..4000 {
        client
            .start(
                request::SEND_MESSAGE,
                &message("pipelined", number % 4, ""),
                number.to_string().as_bytes(),
            )
            .unwrap();
    }
    let mut shards = std::collections::BTreeSet::new();
    for _ in 0..4000 {
        let reply = client.receive().unwrap();
        let (number, reply) = (reply.head.opaque - 1, Reply::from(reply).ok());
        assert_eq!(reply.number("queueOffset"), i64::from(number / 4));
        shards.insert(hypergol_shards::Handle(handle_of(&reply.fields["msgId"]) as u64).shard());
    }
    assert_eq!(shards.len(), 2);
    for queue_id in 0..4 {
        let bodies = client.read_queue("pipelined", queue_id).into_iter().map(|message| message.body);
        assert!(bodies.eq((queue_id..4000).step_by(4).map(|number| number.to_string().into_bytes())));
    }
}
