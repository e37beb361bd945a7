//! Every kind of message, in raw frames. A branch on `is_java` is a difference that
//! `docs/compatibility.md` lists.

use std::collections::BTreeMap;
use std::io::Write;

use hypergol_remoting::bodies::{LockReply, LockRequest, MessageQueue};
use hypergol_shards::uring::wall_ms;
use serde_json::json;

use crate::support::*;

on_both_brokers! {
    a_send_back_is_retried_until_a_limit_and_then_dead,
    a_plain_send_to_a_retry_topic_may_be_dead_at_once,
    timers_have_limits_and_can_be_recalled,
    a_transaction_is_settled_once,
    an_unanswered_transaction_is_checked_up_to_the_limit,
    a_lock_has_one_owner,
    selectors_match_as_in_java,
    a_bad_selector_never_matches_everything,
    lookups_are_exact,
    one_reset_is_enough,
    a_recreated_topic_starts_afresh,
    a_message_at_the_size_limit_completes_every_path,
    the_newer_cpp_dialect_is_understood,
}

fn send_back(
    client: &mut Client,
    message: &Message,
    group: &str,
    delay_level: i32,
    limit: Option<i32>,
) -> Reply {
    let fields = SendBack {
        handle: handle_of(&message.offset_id),
        group,
        delay_level,
        origin_topic: Some(&message.topic),
        max_reconsume_times: limit,
    };
    client.ask(request::CONSUMER_SEND_MSG_BACK, &fields, &[])
}

fn property<'a>(message: &'a Message, name: &str) -> &'a str {
    message.properties.get(name).map_or("-", |value| value)
}

fn a_send_back_is_retried_until_a_limit_and_then_dead(at: &Endpoints) {
    let mut client = at.with_topic("failing", 2);
    let config = json!({"groupName": "triers", "retryMaxTimes": 2}).to_string();
    client.ask(request::UPDATE_AND_CREATE_SUBSCRIPTIONGROUP, &(), config.as_bytes()).ok();
    let stored =
        client.ask(request::GET_SUBSCRIPTIONGROUP_CONFIG, &GetGroup { group: "triers" }, &[]).ok().json();
    assert_eq!([&stored["retryMaxTimes"], &stored["retryQueueNums"]], [2, 1]);

    client.send(message("failing", 1, "TAGS\x01t"), "poison").ok();
    let original = client.await_message("failing", 1, 0);
    let mut current = original.clone();
    for (offset, level) in [(0, "3"), (1, "4")] {
        send_back(&mut client, &current, "triers", 0, None).ok();
        current = client.await_message("%RETRY%triers", 0, offset);
        assert_eq!(
            (i64::from(current.origin.reconsume_times), property(&current, "DELAY")),
            (offset + 1, level)
        );
    }
    send_back(&mut client, &current, "triers", 0, None).ok();
    send_back(&mut client, &original, "triers", 0, Some(0)).ok();
    send_back(&mut client, &original, "triers", -1, None).ok();
    for (offset, retries) in [(0, 3), (1, 1), (2, 1)] {
        let dead = client.await_message("%DLQ%triers", 0, offset);
        assert_eq!(
            (dead.origin.reconsume_times, &dead.body, dead.origin.born_ms),
            (retries, &original.body, original.origin.born_ms)
        );
        let names = ["RETRY_TOPIC", "ORIGIN_MESSAGE_ID", "UNIQ_KEY", "TAGS"];
        assert_eq!(
            names.map(|name| property(&dead, name)),
            ["failing", &original.offset_id, property(&original, "UNIQ_KEY"), "t"]
        );
    }
    let nowhere = SendBack { handle: 1 << 50, group: "triers", ..SendBack::default() };
    assert_eq!(client.ask(request::CONSUMER_SEND_MSG_BACK, &nowhere, &[]).code, response::SYSTEM_ERROR);
}

fn a_plain_send_to_a_retry_topic_may_be_dead_at_once(at: &Endpoints) {
    let mut client = at.with_topic("resent", 1);
    let resend = |client: &mut Client, times| {
        let fields = SendMessage {
            reconsume_times: Some(times),
            max_reconsume_times: Some(2),
            ..message("%RETRY%resenders", 0, "DELAY\x011")
        };
        client.send(fields, times.to_string()).ok();
    };
    resend(&mut client, 2);
    resend(&mut client, 3);
    assert_eq!(lock(&mut client, request::LOCK_BATCH_MQ, "resenders", "me", "resent", &[0]), [0]);
    resend(&mut client, 1);
    assert_eq!(client.await_message("%RETRY%resenders", 0, 0).body, b"2");
    assert_eq!([0, 1].map(|offset| client.await_message("%DLQ%resenders", 0, offset).body), [b"3", b"1"]);
}

fn timers_have_limits_and_can_be_recalled(at: &Endpoints) {
    let mut client = at.with_topic("timed", 1);
    let mut send = |properties: &str, body: &str| client.send(message("timed", 0, properties), body);
    send("TIMER_DELIVER_MS\x011000", "past").ok();
    assert_eq!(send("TIMER_DELAY_MS\x01soon", "x").code, response::MESSAGE_ILLEGAL);
    assert_eq!(
        send(&format!("TIMER_DELAY_SEC\x01{}", 40 * 86_400), "x").code,
        if at.is_java { 13 } else { 0 }
    );
    assert_eq!(send(&format!("TIMER_DELAY_SEC\x01{}", 40 * 86_400 + 1), "x").code, response::MESSAGE_ILLEGAL);
    let due_ms = wall_ms() + 5000;
    let [recalled, kept] = ["recalled", "kept"]
        .map(|name| send(&format!("TIMER_DELIVER_MS\x01{due_ms}\x02UNIQ_KEY\x01{name}"), name).ok());
    assert!(
        !send("DELAY\x0199\x02TIMER_DELAY_SEC\x01999", "clamped").ok().fields.contains_key("recallHandle")
    );

    let recall = |client: &mut Client, handle: &str| {
        client.ask(request::RECALL_MESSAGE, &Recall { topic: "timed", handle }, &[])
    };
    assert_eq!(recall(&mut client, &recalled.fields["recallHandle"]).ok().fields["msgId"], "recalled");
    assert_eq!(recall(&mut client, "not a handle").code, response::ILLEGAL_OPERATION);
    let [past, clamped, fired] = [0, 1, 2].map(|offset| client.await_message("timed", 0, offset));
    assert_eq!([&past.body[..], &clamped.body, &fired.body], [&b"past"[..], b"clamped", b"kept"]);
    assert_eq!([property(&clamped, "DELAY"), property(&clamped, "TIMER_DELAY_SEC")], ["5", "-"]);
    assert!(fired.store_ms >= due_ms - if at.is_java { 1000 } else { 0 });
    assert_eq!(recall(&mut client, &kept.fields["recallHandle"]).code, response::ILLEGAL_OPERATION);
    assert_eq!(client.max_offset("timed", 0).unwrap(), 3);
}

const HALF: &str = "TRAN_MSG\x01true\x02PGROUP\x01producers\x02CHECK_IMMUNITY_TIME_IN_SECONDS\x01600";

fn a_transaction_is_settled_once(at: &Endpoints) {
    let mut client = at.with_topic("settled", 1);
    let [kept, dropped, last] = ["kept", "dropped", "last"].map(|body| {
        client.send(SendMessage { sys_flag: 4, born_ms: wall_ms(), ..message("settled", 0, HALF) }, body).ok()
    });
    let stranger = EndTransaction { producer_group: b"strangers", ..end_of(&dropped, 8) };
    assert_eq!(client.ask(request::END_TRANSACTION, &stranger, &[]).code, response::SYSTEM_ERROR);
    for (half, decision) in [(&kept, 8), (&kept, 8), (&dropped, 12), (&dropped, 8), (&last, 8)] {
        client.ask(request::END_TRANSACTION, &end_of(half, decision), &[]);
    }
    let expected: &[&str] = if at.is_java { &["kept", "kept", "dropped", "last"] } else { &["kept", "last"] };
    client.await_end("settled", 0, expected.len() as i64);
    assert_eq!(client.pull(pull("settled", 0, 0)).bodies(), expected);
    let delivered = client.await_message("settled", 0, 0).origin;
    assert_eq!((delivered.sys_flag, delivered.prepared_offset as i64), (8, handle_of(&kept.fields["msgId"])));

    let flag_alone = client.send(SendMessage { sys_flag: 4, ..message("settled", 0, "") }, "x");
    assert_eq!(flag_alone.code, if at.is_java { 0 } else { response::MESSAGE_ILLEGAL });
}

fn an_unanswered_transaction_is_checked_up_to_the_limit(at: &Endpoints) {
    let (mut client, mut other_producer) = (at.with_topic("undecided", 1), at.client());
    let beat =
        json!({"clientID": "other", "producerDataSet": [{"groupName": "ditherers"}], "consumerDataSet": []});
    other_producer.ask(request::HEART_BEAT, &(), beat.to_string().as_bytes()).ok();
    let fields = SendMessage {
        sys_flag: 4,
        born_ms: wall_ms(),
        ..message("undecided", 0, "TRAN_MSG\x01true\x02PGROUP\x01ditherers\x02UNIQ_KEY\x01ID")
    };
    client.send(fields, "in doubt").ok();
    for count in 1..=HASTY_CHECK_LIMIT {
        let check = Reply::from(other_producer.receive().unwrap());
        assert_eq!((check.code, &*check.fields["transactionId"]), (request::CHECK_TRANSACTION_STATE, "ID"));
        let half = &check.messages()[0];
        assert_eq!(
            (&*half.topic, property(half, "TRANSACTION_CHECK_TIMES")),
            ("undecided", &*count.to_string())
        );
    }
    eventually("it is shown as exhausted", || {
        let shown = client.pull(pull("TRANS_CHECK_MAX_TIME_TOPIC", 0, 0)).messages();
        shown.iter().any(|half| half.body == b"in doubt" && property(half, "REAL_TOPIC") == "undecided")
    });
    assert_eq!(client.max_offset("undecided", 0).unwrap(), 0);
}

pub fn lock(
    client: &mut Client,
    code: i32,
    group: &str,
    owner: &str,
    topic: &str,
    queue_ids: &[i32],
) -> Vec<i32> {
    let mq_set = queue_ids
        .iter()
        .map(|&queue_id| MessageQueue { broker_name: "broker-a".into(), queue_id, topic: topic.into() })
        .collect();
    let body =
        serde_json::to_vec(&LockRequest { consumer_group: group.into(), client_id: owner.into(), mq_set })
            .unwrap();
    let granted = serde_json::from_slice(&client.ask(code, &(), &body).ok().body)
        .map_or(Vec::new(), |reply: LockReply| reply.granted);
    granted
        .into_iter()
        .map(|queue| queue.queue_id)
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .collect()
}

fn a_lock_has_one_owner(at: &Endpoints) {
    drop(at.with_topic("locked", 4));
    // A connection for each request, since a lock must outlive it.
    let ask = |code, group, owner, queue_ids: &[i32]| {
        lock(&mut at.client(), code, group, owner, "locked", queue_ids)
    };
    assert_eq!(ask(request::LOCK_BATCH_MQ, "lockers", "a", &[0, 1]), [0, 1]);
    assert_eq!(ask(request::LOCK_BATCH_MQ, "lockers", "b", &[0, 1, 2, 3]), [2, 3]);
    assert_eq!(ask(request::LOCK_BATCH_MQ, "others", "b", &[0]), [0]);
    ask(request::UNLOCK_BATCH_MQ, "lockers", "a", &[1, 2]);
    assert_eq!(ask(request::LOCK_BATCH_MQ, "lockers", "c", &[0, 1, 2]), [1]);
    assert_eq!(ask(request::LOCK_BATCH_MQ, "lockers", "a", &[0, 1]), [0]);
}

fn select<'a>(topic: &'a str, selector: &'a str) -> PullMessage<'a> {
    PullMessage { expression_type: Some("SQL92"), subscription: Some(selector), ..pull(topic, 0, 0) }
}

fn selectors_match_as_in_java(at: &Endpoints) {
    let mut client = at.with_topic("selected", 1);
    let messages = [
        ("a", "n=1 s=hello b=true TAGS=x"),
        ("b", "n=5 s=it's m=5 b=no"),
        ("c", "n=1.5 m=2"),
        ("d", "n=-3 s=shell m=10"),
        ("e", "n=x"),
    ];
    for (body, properties) in messages {
        client.send(message("selected", 0, &properties.replace('=', "\x01").replace(' ', "\x02")), body).ok();
    }
    client.await_end("selected", 0, 5);
    let cases = [
        ("n = 1", "a"),
        ("n <> 1", "bd"),
        ("n > 1", "b"),
        ("n > 1.0", "bc"),
        ("n <= -3 or 5 <= n", "bd"),
        ("n < 2e0", "acd"),
        ("n = '1.5'", "c"),
        ("n < m", "cd"),
        ("n = m", "b"),
        ("n between -3 and 1", "ad"),
        ("n NOT BETWEEN 0 AND 4", "bd"),
        ("s in ('hello', 'it''s')", "ab"),
        ("s NOT IN ('hello')", "bd"),
        ("s IS NULL", "ce"),
        ("TAGS is not null and TAGS = 'x'", "a"),
        ("s CONTAINS 'ell'", "ad"),
        ("s NOT CONTAINS 'ell'", "b"),
        ("NOT (s CONTAINS 'ell')", "bce"),
        ("s STARTSWITH 'he' OR s ENDSWITH 'll'", "ad"),
        ("b = TRUE", "a"),
        ("b = false", "b"),
        ("NOT (m = 5)", "cd"),
        ("m = 5 OR TRUE", "abcde"),
        ("NOT (m = 5 AND FALSE)", "abcde"),
        ("n > 0 OR s IS NULL", "ab"),
        ("m = 2 OR m = 5 AND s IS NULL", "c"),
    ];
    let wrong: Vec<_> = cases
        .iter()
        .map(|&(selector, expected)| {
            (selector, expected, client.pull(select("selected", selector)).bodies().concat())
        })
        .filter(|(_, expected, found)| expected != found)
        .collect();
    assert_eq!(wrong, []);
}

fn a_bad_selector_never_matches_everything(at: &Endpoints) {
    let mut client = at.with_topic("unselected", 1);
    client.send(message("unselected", 0, "a\x01x"), "x").ok();
    client.await_end("unselected", 0, 1);
    let mut check = |selector: &str| {
        let data = json!({"topic": "unselected", "subString": selector, "expressionType": "SQL92"});
        client
            .ask(
                request::CHECK_CLIENT_CONFIG,
                &(),
                json!({"clientId": "c", "group": "g", "subscriptionData": data}).to_string().as_bytes(),
            )
            .code
    };
    assert_eq!(
        ["a = 'x'", "a >", "a > 'x'", "a = NULL", "a BETWEEN 2 AND 1"].map(&mut check),
        [0, 23, 23, 23, 23]
    );
    assert_eq!(check("a LIKE 'x%'"), if at.is_java { 0 } else { 23 });
    assert_eq!(client.pull(select("unselected", "a >")).code, if at.is_java { 0 } else { 23 });
}

fn lookups_are_exact(at: &Endpoints) {
    let mut client = at.with_topic("sought", 2);
    // "Aa" and "BB" have the same hash in Java.
    let sent = [(0, "Aa"), (1, "BB"), (1, "Aa")].map(|(queue_id, key)| {
        client
            .send(
                message(
                    "sought",
                    queue_id,
                    &format!("KEYS\x01{key}\x02TAGS\x01tag{queue_id}\x02UNIQ_KEY\x01{queue_id}{key}{key:.1}"),
                ),
                key,
            )
            .ok()
    });
    let by_key = QueryMessage {
        topic: "sought",
        key: b"Aa",
        max_messages: 32,
        end_ms: i64::MAX,
        ..QueryMessage::default()
    };
    let mut count = |fields: QueryMessage| client.ask(request::QUERY_MESSAGE, &fields, &[]).messages().len();
    eventually("the index is built", || {
        count(QueryMessage { key: b"1AaA", is_unique_key: true, ..by_key }) == 1
    });
    assert_eq!(count(by_key), if at.is_java { 3 } else { 2 });
    assert_eq!(count(QueryMessage { max_messages: 1, ..by_key }), 1);
    assert_eq!(count(QueryMessage { key: b"tag1", index_type: Some("T"), ..by_key }), 2);
    assert_eq!(
        client.ask(request::QUERY_MESSAGE, &QueryMessage { end_ms: 1000, ..by_key }, &[]).code,
        response::QUERY_NOT_FOUND
    );

    let handle = handle_of(&sent[1].fields["msgId"]);
    let mut view = |handle, topic| {
        client.ask(request::VIEW_MESSAGE_BY_ID, &ViewMessage { handle, topic: Some(topic) }, &[])
    };
    assert_eq!(view(handle, "sought").ok().bodies(), ["BB"]);
    assert_eq!(
        [view(handle, "another").code, view(handle + 1, "sought").code, view(i64::MAX, "sought").code],
        [16, 1, 1]
    );
}

fn one_reset_is_enough(at: &Endpoints) {
    let mut client = at.with_topic("rewound", 2);
    for queue_id in [0, 0, 0, 1, 1] {
        client.send(message("rewound", queue_id, ""), "x").ok();
    }
    client.await_end("rewound", 1, 2);
    let sys_flag = pull_flag::SUBSCRIPTION | pull_flag::COMMIT_OFFSET;
    let running =
        PullMessage { group: "rewinders", sys_flag, commit_offset: Some(3), ..pull("rewound", 0, 3) };
    client.pull(running);
    let all = ResetOffset {
        topic: "rewound",
        group: "rewinders",
        time_ms: -1,
        is_forced: true,
        queue_id: Some(-1),
        offset: Some(-1),
    };
    let table =
        String::from_utf8(client.ask(request::INVOKE_BROKER_TO_RESET_OFFSET, &all, &[]).ok().body).unwrap();
    assert!(table.contains(r#"{"brokerName":"broker-a","queueId":1,"topic":"rewound"}:2"#), "{table}");
    let mut reset =
        |fields: ResetOffset| client.ask(request::INVOKE_BROKER_TO_RESET_OFFSET, &fields, &[]).code;
    assert_eq!(
        [
            reset(ResetOffset { group: "nobody", ..all }),
            reset(ResetOffset { queue_id: Some(0), offset: Some(9), ..all })
        ],
        [26, 1]
    );
    assert_eq!(
        [
            reset(ResetOffset { time_ms: 1, ..all }),
            reset(ResetOffset { queue_id: Some(0), offset: Some(1), ..all })
        ],
        [0, 0]
    );

    client.commit("rewinders", "rewound", 0, 3).ok();
    assert_eq!([0, 1].map(|queue_id| client.committed("rewinders", "rewound", queue_id)), [Some(1), Some(0)]);
    let moved = client.pull(running);
    assert_eq!((moved.code, moved.number("nextBeginOffset")), (response::PULL_OFFSET_MOVED, 1));
    client.commit("rewinders", "rewound", 0, 3).ok();
    assert_eq!(client.committed("rewinders", "rewound", 0), Some(if at.is_java { 3 } else { 1 }));
}

fn a_recreated_topic_starts_afresh(at: &Endpoints) {
    let mut client = at.with_topic("reborn", 2);
    client.send(message("reborn", 1, "KEYS\x01old"), "old").ok();
    client.await_message("reborn", 1, 0);
    client.commit("readers", "reborn", 1, 1).ok();

    // Shrinking hides a queue, and growing shows its messages again.
    client.create_topic("reborn", 1).unwrap();
    assert_eq!(client.pull(pull("reborn", 1, 0)).code, response::INVALID_PARAMETER);
    let read_only = UpdateTopic {
        topic: "reborn",
        read_queues: 3,
        write_queues: 3,
        perm: 4,
        filter_type: Some("SINGLE_TAG"),
        ..UpdateTopic::default()
    };
    client.ask(request::UPDATE_AND_CREATE_TOPIC, &read_only, &[]).ok();
    assert_eq!(client.pull(pull("reborn", 1, 0)).bodies(), ["old"]);
    assert_eq!(
        client.send(message("reborn", 2, ""), "x").code,
        if at.is_java { 0 } else { response::NO_PERMISSION }
    );

    client.ask(request::DELETE_TOPIC_IN_BROKER, &OfTopic { topic: "reborn" }, &[]).ok();
    at.namesrv_client().ask(request::DELETE_TOPIC_IN_NAMESRV, &OfTopic { topic: "reborn" }, &[]).ok();
    assert_eq!(client.pull(pull("reborn", 1, 0)).code, response::TOPIC_NOT_EXIST);
    client.create_topic("reborn", 2).unwrap();
    assert_eq!(
        (client.max_offset("reborn", 1).unwrap(), client.committed("readers", "reborn", 1)),
        (0, None)
    );
    let old = QueryMessage {
        topic: "reborn",
        key: b"old",
        max_messages: 1,
        end_ms: i64::MAX,
        ..QueryMessage::default()
    };
    assert_eq!(
        client.ask(request::QUERY_MESSAGE, &old, &[]).code,
        if at.is_java { 0 } else { response::QUERY_NOT_FOUND }
    );
}

fn a_message_at_the_size_limit_completes_every_path(at: &Endpoints) {
    let (topic, group, body) = ("t".repeat(127), "g".repeat(120), vec![7; 4 << 20]);
    let mut client = at.with_topic(&topic, 1);
    let at_limit = |properties: &str| {
        format!("{properties}\x02UNIQ_KEY\x01{}\x02fill\x01{}", "K".repeat(128), "v".repeat(30_720))[..30_720]
            .to_owned()
    };
    client.send(message(&topic, 0, &at_limit("TIMER_DELAY_MS\x012000")), &body).ok();
    client.await_message(&topic, 0, 0);
    let half =
        client.send(SendMessage { born_ms: wall_ms(), ..message(&topic, 0, &at_limit(HALF)) }, &body).ok();
    client.ask(request::END_TRANSACTION, &end_of(&half, 8), &[]).ok();
    for offset in 0..2 {
        let delivered = client.await_message(&topic, 0, offset);
        send_back(&mut client, &delivered, &group, 1, Some(1)).ok();
        let retried = client.await_message(&format!("%RETRY%{group}"), 0, offset);
        send_back(&mut client, &retried, &group, 1, Some(1)).ok();
        assert!(client.await_message(&format!("%DLQ%{group}"), 0, offset).body == body);
    }
}

/// The 2.x C++ client has no package to test with. It sends bare numbers, ordinals, and a useless `codeSet`.
fn the_newer_cpp_dialect_is_understood(at: &Endpoints) {
    let mut client = at.with_topic("cpp", 1);
    let mut ask = |code: i32, fields: serde_json::Value, body: &str| {
        let header = json!({"code": code, "language": "CPP", "version": 333, "opaque": 77, "flag": 0, "remark": "", "extFields": fields});
        let header = header.to_string() + "\n";
        let lengths = [4 + header.len() + body.len(), header.len()].map(|len| (len as u32).to_be_bytes());
        client.socket().write_all(&[&lengths.concat(), header.as_bytes(), body.as_bytes()].concat()).unwrap();
        loop {
            let reply = client.receive().unwrap();
            assert_eq!(reply.head.format, hypergol_remoting::Format::Json);
            if reply.head.is_response() {
                return Reply::from(reply).ok();
            }
        }
    };
    let send = json!({"a": "p", "b": "cpp", "c": "TBW102", "d": 4, "e": 0, "f": 0, "g": "1700000000000", "h": 0, "i": "TAGS\u{1}7\u{2}", "j": "0", "k": "0", "l": 16, "m": "0"});
    ask(request::SEND_MESSAGE_V2, send, "from C++");
    let subscription = json!({"topic": "cpp", "subString": "7", "subVersion": "1700000000000", "tagsSet": ["7"], "codeSet": [7]});
    let consumer = json!({"groupName": "cpp", "consumeFromWhere": 4, "consumeType": 1, "messageModel": 1, "subscriptionDataSet": [subscription]});
    ask(
        request::HEART_BEAT,
        json!({}),
        &json!({"clientID": "1@host", "consumerDataSet": [consumer]}).to_string(),
    );
    let pull = json!({
        "consumerGroup": "cpp", "topic": "cpp", "queueId": 0, "maxMsgNums": 32, "sysFlag": 6, "queueOffset": "0",
        "commitOffset": "0", "subVersion": "0", "suspendTimeoutMillis": "15000", "subscription": "7",
    });
    let pulled = ask(request::PULL_MESSAGE, pull, "");
    assert_eq!(pulled.bodies(), ["from C++"]);
    let offset = handle_of(&pulled.messages()[0].offset_id).to_string();
    ask(
        request::CONSUMER_SEND_MSG_BACK,
        json!({"group": "cpp", "delayLevel": 1, "offset": offset, "unitMode": "0", "maxReconsumeTimes": "16"}),
        "",
    );
    assert_eq!(at.client().await_message("%RETRY%cpp", 0, 0).body, b"from C++");
}

#[test]
fn after_a_restart_a_pull_that_beats_its_heartbeat_is_served_and_still_selected() {
    let broker = Broker::start();
    let mut client = broker.with_topic("t", 1);
    for number in 0..3 {
        client.send(message("t", 0, &format!("n\x01{number}")), number.to_string()).ok();
    }
    let beat =
        String::from_utf8(heartbeat("c", "readers", "t", "n = 1")).unwrap().replace("\"TAG\"", "\"SQL92\"");
    client.ask(request::HEART_BEAT, &(), beat.as_bytes()).ok();

    let broker = Broker::start_in(broker.kill(), &[]);
    let mut client = broker.client();
    let bare =
        PullMessage { sys_flag: 0, subscription: None, subscription_version: Some(1), ..select("t", "") };
    assert_eq!(client.pull(bare).bodies(), ["1"]);
    assert_eq!(
        client.pull(PullMessage { subscription_version: Some(2), ..bare }).code,
        response::SUBSCRIPTION_NOT_LATEST
    );
    assert_eq!(
        client.pull(PullMessage { group: "by-tag", expression_type: Some("TAG"), ..bare }).bodies().len(),
        3
    );
}

#[test]
fn conflicts_and_stranded_messages_are_reported() {
    let broker = Broker::start();
    let (mut first, mut second) = (broker.with_topic("t", 2), broker.client());
    first.ask(request::HEART_BEAT, &(), &heartbeat("twin", "g", "t", "a")).ok();
    second.ask(request::HEART_BEAT, &(), &heartbeat("twin", "g", "t", "b")).ok();
    first.send(message("t", 1, ""), "x").ok();
    first.create_topic("t", 1).unwrap();
    for report in [
        "have the client id \"twin\"",
        "subscribe differently",
        "t queue 1 holds 1 messages, which are stranded",
    ] {
        eventually(report, || broker.log().contains(report));
    }
}

#[test]
fn kill_9_among_100_000_timers_and_open_transactions_delivers_each_message_once() {
    const TIMERS: usize = 100_000;
    const HALVES: usize = 10_000;
    let mut broker = Broker::start();
    let mut client = broker.with_topic("t", 4);
    let pipeline = |client: &mut Client, count: usize, start: &dyn Fn(&mut Client, usize) -> i32| {
        let mut replies = BTreeMap::new();
        for chunk in (0..count).step_by(500) {
            (chunk..count.min(chunk + 500)).for_each(|number| _ = start(client, number));
            replies.extend(
                (chunk..count.min(chunk + 500))
                    .map(|_| client.receive().map(|reply| (reply.head.opaque, Reply::from(reply))).unwrap()),
            );
        }
        replies.into_values().collect::<Vec<_>>()
    };
    let send = |client: &mut Client, properties: &str, number: usize| {
        client
            .start(
                request::SEND_MESSAGE,
                &message("t", number as i32 % 4, properties),
                number.to_string().as_bytes(),
            )
            .unwrap()
    };
    let halves = pipeline(&mut client, HALVES, &|client, number| send(client, HALF, TIMERS + number));
    // They fall due over three seconds, from when the last is likely to be stored.
    let first_ms = wall_ms() + 3000;
    let timers = pipeline(&mut client, TIMERS, &|client, number| {
        send(client, &format!("TIMER_DELIVER_MS\x01{}", first_ms + number as i64 * 7 % 3000), number)
    });
    assert!(halves.iter().chain(&timers).all(|reply| reply.code == response::SUCCESS));

    let delivered = |client: &mut Client| {
        (0..4).map(|queue_id| client.max_offset("t", queue_id).unwrap() as usize).sum::<usize>()
    };
    let decide = |client: &mut Client, number: usize| {
        client
            .start(
                request::END_TRANSACTION,
                &end_of(&halves[number], if number.is_multiple_of(2) { 8 } else { 12 }),
                &[],
            )
            .unwrap()
    };
    for round in 1..=4 {
        eventually("timers are falling due", || delivered(&mut client) >= round * TIMERS / 6);
        // Earlier decisions are repeated, as after a check-back, and the kill comes while these are in flight.
        pipeline(&mut client, (round - 1) * HALVES / 5, &decide);
        ((round - 1) * HALVES / 5..round * HALVES / 5).for_each(|number| _ = decide(&mut client, number));
        broker = Broker::start_in(broker.kill(), &[]);
        client = broker.client();
    }
    pipeline(&mut client, HALVES, &decide);
    eventually("everything is delivered", || delivered(&mut client) >= TIMERS + HALVES / 2);
    let bodies = (0..4)
        .flat_map(|queue_id| client.read_queue("t", queue_id))
        .map(|message| String::from_utf8(message.body).unwrap());
    let mut numbers: Vec<usize> = bodies.map(|body| body.parse().unwrap()).collect();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq((0..TIMERS).chain((TIMERS..TIMERS + HALVES).step_by(2))));
}
