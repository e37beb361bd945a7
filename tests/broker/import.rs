//! Importing the stores that Apache's brokers have really written.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::Value;

use crate::support::http::Scrape;
use crate::support::java::JavaBroker;
use crate::support::*;

/// Level 2 may be delivered by either broker, and level 3 by neither.
const SETTINGS: [&str; 4] = [
    "messageDelayLevel=1s 15s 1h",
    "mappedFileSizeCommitLog=1048576",
    "maxMessageSize=262144",
    "transactionCheckMax=1000000",
];
const QUEUES: [(&str, i32); 5] =
    [("orders", 0), ("orders", 1), ("orders", 2), ("reborn", 0), ("%DLQ%billing", 0)];

fn unique(more: &str) -> String {
    encoded(&format!("UNIQ_KEY={:032X};{more}", fastrand::u128(..)))
}

/// Returns the bodies that the topic `held` must end up with, and how many messages must go on waiting.
fn mixed_workload(client: &mut Client, has_timers: bool) -> (Vec<&'static str>, f64) {
    for (topic, queues) in [("orders", 3), ("held", 1), ("reborn", 1)] {
        client.create_topic(topic, queues).unwrap();
    }
    client.send(message("reborn", 0, ""), "of the earlier topic").ok();
    client.await_end("reborn", 0, 1);
    client.delete_topic("reborn").unwrap();
    client.create_topic("reborn", 1).unwrap();
    client.send(message("reborn", 0, ""), "of the later topic").ok();

    for number in 0..600 {
        let properties = unique(&format!("KEYS=order-{number};TAGS=tag-{}", number % 2));
        client.send(message("orders", number % 3, &properties), format!("{number:>5000}")).ok();
    }
    client.join("c", "billing", "orders");
    [(0, 200), (1, 77)]
        .into_iter()
        .for_each(|(queue, offset)| drop(client.commit("billing", "orders", queue, offset).ok()));
    let first = client.await_message("orders", 0, 0).offset_id;
    [-1, 3].into_iter().for_each(|level| client.give_back("billing", "orders", &first, level));

    let mut delayed = vec![("DELAY=1", "level, past"), ("DELAY=2", "level, soon"), ("DELAY=3", "level, far")];
    if has_timers {
        delayed.extend([
            ("TIMER_DELAY_SEC=2", "timer, past"),
            ("TIMER_DELAY_SEC=15", "timer, soon"),
            ("TIMER_DELAY_SEC=3600", "timer, far"),
        ]);
        let sent = client.send(message("held", 0, &unique("TIMER_DELAY_SEC=3600")), "recalled").ok();
        client
            .ask(
                request::RECALL_MESSAGE,
                &Recall { topic: "held", handle: &sent.fields["recallHandle"] },
                &[],
            )
            .ok();
    }
    delayed.iter().for_each(|(delay, body)| drop(client.send(message("held", 0, &unique(delay)), body).ok()));
    for (body, decision) in [("rolled back", 12), ("committed", 8), ("open", 0)] {
        let half = client.send_half("held", 0, body);
        client.decide(&half, decision);
    }
    let arrived = 2 + i64::from(has_timers);
    eventually("the short delays are over", || client.max_offset("held", 0).unwrap() >= arrived);
    // Java keeps a rollback in memory for a while, and would forget it at a stop.
    eventually("Java has noted both decisions", || {
        let noted = client.pull(pull("RMQ_SYS_TRANS_OP_HALF_TOPIC", 0, 0)).bodies();
        let count = noted.iter().flat_map(|body| body.split_terminator(',')).count() as i64;
        // 4.9 writes one for each, in a topic that cannot be pulled.
        count.max(client.max_offset("RMQ_SYS_TRANS_OP_HALF_TOPIC", 0).unwrap()) >= 2
    });
    let bodies = delayed
        .iter()
        .map(|&(_, body)| body)
        .filter(|body| !body.ends_with("far"))
        .chain(["committed", "open"]);
    (bodies.collect(), 1.0 + f64::from(has_timers))
}

/// All that a consumer sees, but for where each message lies in the log.
fn contents(client: &mut Client) -> Vec<Vec<Message>> {
    let read = |&(topic, queue): &(&str, i32)| {
        client
            .read_queue(topic, queue)
            .into_iter()
            .map(|found| Message { offset_id: String::new(), ..found })
            .collect()
    };
    QUEUES.iter().map(read).collect()
}

fn files(folder: &Path) -> BTreeMap<PathBuf, (u64, SystemTime)> {
    let entries =
        folder.read_dir().unwrap().map(Result::unwrap).flat_map(|entry| match entry.metadata().unwrap() {
            found if found.is_dir() => files(&entry.path()),
            found => [(entry.path(), (found.len(), found.modified().unwrap()))].into(),
        });
    entries.collect()
}

fn consumers_carry_on(version: &str) {
    let (java, data) = (JavaBroker::start_with(version, &SETTINGS), scratch());
    let store = java.folder.path().join("store");
    let import = || {
        let mut command = hypergol(&["store", "import", "--format", "json", "--cores", &cores(2)]);
        command.arg(&store).arg("--data").arg(data.path());
        command
    };
    let (mut expected, far) = mixed_workload(&mut java.at.client(), version >= "5");
    let before = contents(&mut java.at.client());
    assert!(error_of(&mut import()).contains("stop it first"));
    let _folder = java.stop();

    // An import that stops halfway leaves nothing that a broker would serve, and can be run again.
    let log = store.join("commitlog/00000000000001048576");
    let intact = std::fs::read(&log).unwrap();
    let mut damaged = intact.clone();
    damaged[1000] ^= 1;
    std::fs::write(&log, damaged).unwrap();
    assert!(error_of(&mut import()).contains("fails its checksum"));
    assert!(error_of(&mut serve(data.path(), &[])).contains("did not finish"));
    std::fs::write(&log, intact).unwrap();

    let untouched = files(&store);
    let report: Value = serde_json::from_str(&stdout_of(&mut import())).unwrap();
    assert_eq!([&report["consumer_offsets"], &report["open_transactions"]], [2, 1], "{report}");
    assert!(error_of(&mut import()).contains("holds a broker's data already"));
    assert_eq!(files(&store), untouched);

    let broker = Broker::start_in(data, &["--transaction-check-interval", "100ms"]);
    let mut client = broker.client();
    assert!(contents(&mut client) == before && before[3].len() == 1);
    assert_eq!(
        [0, 1, 2].map(|queue| client.committed("billing", "orders", queue)),
        [Some(200), Some(77), None]
    );
    assert_eq!(broker.json_of("message find orders order-301")["offset"], 100);
    let search =
        SearchOffset { topic: "orders", queue_id: 1, time_ms: before[1][150].store_ms, boundary: None };
    let first_then = before[1].iter().position(|found| found.store_ms == search.time_ms).unwrap();
    assert_eq!(client.offset(request::SEARCH_OFFSET_BY_TIMESTAMP, &search).unwrap(), first_then as i64);
    assert_eq!(client.send(message("orders", 2, ""), "next").ok().number("queueOffset"), 200);

    let mut producer = broker.client();
    let beat = br#"{"clientID": "p", "producerDataSet": [{"groupName": "producers"}]}"#;
    producer.ask(request::HEART_BEAT, &(), beat).ok();
    let check = Reply::from(producer.receive().unwrap());
    assert_eq!(check.bodies(), ["open"]);
    let commit = EndTransaction {
        producer_group: b"producers",
        handle: check.number("commitLogOffset"),
        decision: 8,
        ..EndTransaction::default()
    };
    client.ask(request::END_TRANSACTION, &commit, &[]).ok();
    eventually("only the far ones wait", || {
        Scrape::of(&broker.http).sum("rocketmq_timing_messages topic=held") == Some(far)
    });
    client.await_end("held", 0, expected.len() as i64);
    let mut delivered = client.pull(pull("held", 0, 0)).bodies();
    delivered.sort();
    expected.sort();
    assert_eq!(delivered, expected);
    assert_eq!(Scrape::of(&broker.http).sum("rocketmq_timing_messages topic=%RETRY%billing"), Some(1.0));
}

#[test]
fn consumers_carry_on_from_a_store_of_5() {
    consumers_carry_on("5.5.1");
}

#[test]
fn consumers_carry_on_from_a_store_of_4() {
    consumers_carry_on("4.9.7");
}
