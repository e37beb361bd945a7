//! What an operator can change without a restart.

use crate::support::http::Scrape;
use crate::support::*;

fn set(broker: &Broker, line: &str) -> Reply {
    broker.client().ask(request::UPDATE_BROKER_CONFIG, &(), line.as_bytes())
}

#[track_caller]
fn await_log(broker: &Broker, what: &str) {
    eventually(what, || {
        broker.log().lines().any(|line| line.contains(what) && line.contains("by=127.0.0.1:"))
    });
}

#[test]
fn a_read_only_broker_stays_so_through_a_restart_until_its_configuration_changes() {
    let broker = Broker::start();
    broker.client().send(message("t", 0, ""), "before").ok();
    set(&broker, "brokerPermission=4").ok();
    await_log(&broker, "set brokerPermission to \"4\"");

    let broker = Broker::start_in(broker.kill(), &[]);
    let refusal = broker.client().send(message("t", 0, ""), "x");
    assert!(
        refusal.code == response::NO_PERMISSION && refusal.remark.contains("brokerPermission"),
        "{refusal:?}"
    );
    assert_eq!(broker.client().pull(pull("t", 0, 0)).bodies(), ["before"]);
    let route = &broker.namesrv_client().route("t").unwrap()[0];
    assert_eq!((route.readable, route.writable), (4, 0));
    eventually("the start tells of it", || broker.log().contains("brokerPermission is still 4"));

    let broker = Broker::start_in(broker.stop(), &["--permission", "write-only"]);
    assert_eq!(broker.client().pull(pull("t", 0, 0)).code, response::NO_PERMISSION);
    Broker::start_in(broker.stop(), &[]).client().send(message("t", 0, ""), "after").ok();
}

#[test]
fn no_other_setting_changes_and_a_bad_request_changes_nothing() {
    let broker = Broker::start();
    for (line, cause) in [
        ("brokerPermission=4\nflushDiskType=ASYNC_FLUSH", "cannot change at run time"),
        ("brokerPermission=4\nfileReservedTime=0", "a number of hours"),
        ("brokerPermission=9", "read-only (4)"),
        ("autoCreateTopicEnable=maybe", "true or false"),
        ("", "no setting"),
    ] {
        let refusal = set(&broker, line);
        assert!(refusal.code == response::INVALID_PARAMETER && refusal.remark.contains(cause), "{refusal:?}");
    }
    broker.client().send(message("t", 0, ""), "x").ok();
}

#[test]
fn without_auto_creation_only_what_exists_is_served() {
    let broker = Broker::start();
    let mut client = broker.with_topic("known", 1);
    broker.json_of("cluster set --auto-create-topics false --auto-create-groups false");
    let refusals = [
        client.send(message("new", 0, ""), "x"),
        client.pull(pull("known", 0, 0)),
        client.ask(request::HEART_BEAT, &(), &heartbeat("c", "g", "known", "*")),
    ];
    assert_eq!(refusals.each_ref().map(|refusal| refusal.code), [17, 26, 26]);
    assert!(refusals.iter().all(|refusal| refusal.remark.contains("autoCreate")), "{refusals:?}");
    assert!(broker.namesrv_client().route(TEMPLATE_TOPIC).unwrap().is_empty());

    broker.json_of("group create readers");
    client.send(message("known", 0, ""), "x").ok();
    assert_eq!(client.pull(pull("known", 0, 0)).bodies(), ["x"]);
    assert!(stdout_of(&mut broker.command("message tail known --no-follow")).ends_with("  x\n"));
}

#[test]
fn a_pause_holds_for_a_pull_that_was_waiting() {
    let broker = Broker::start();
    let (mut client, mut consumer) = (broker.with_topic("t", 1), broker.client());
    consumer.start(request::PULL_MESSAGE, &PullMessage::long_poll("g", "t", 0, 0), &[]).unwrap();
    consumer.max_offset("t", 0).unwrap();
    broker.json_of("group pause g");
    await_log(&broker, "consume_enable: false");
    client.send(message("t", 0, ""), "x").ok();
    assert_eq!(consumer.receive().unwrap().head.code, response::NO_PERMISSION);

    broker.json_of("group resume g");
    assert_eq!(consumer.pull(PullMessage::long_poll("g", "t", 0, 0)).bodies(), ["x"]);
}

#[test]
fn retention_follows_the_setting_both_ways_and_a_longer_one_outlasts_a_restart() {
    let flags = ["--retention", "1s"];
    let broker = Broker::start_in(scratch(), &flags);
    set(&broker, "fileReservedTime=72").ok();
    broker.client().send(message("t", 0, ""), "kept").ok();
    let broker = Broker::start_in(broker.stop(), &flags);
    // By then the configured second is long over, and retention has looked several times.
    let mut client = broker.client();
    client.send(message("t", 1, &encoded("TIMER_DELAY_SEC=3")), "clock").ok();
    client.await_message("t", 1, 0);
    assert_eq!(client.pull(pull("t", 0, 0)).bodies(), ["kept"]);

    set(&broker, "fileReservedTime=2s").ok();
    eventually("the message has expired", || client.min_offset("t", 0).unwrap() == 1);
}

#[test]
fn a_stuck_transaction_is_checked_again_committed_or_rolled_back() {
    let flags = [
        "--transaction-timeout",
        "1ms",
        "--transaction-check-interval",
        "50ms",
        "--transaction-check-limit",
        "1",
    ];
    let broker = Broker::start_in(scratch(), &flags);
    let (mut client, mut producer) = (broker.with_topic("t", 1), broker.client());
    producer
        .ask(
            request::HEART_BEAT,
            &(),
            br#"{"clientID": "p", "producerDataSet": [{"groupName": "producers"}]}"#,
        )
        .ok();
    let ids =
        ["again", "committed", "dropped"].map(|body| client.send_half("t", 0, body).fields["msgId"].clone());
    let states = || {
        broker
            .json_of("transaction list")
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["state"].clone())
            .collect::<Vec<_>>()
    };
    eventually("all are stuck", || states() == ["stuck"; 3]);
    let mut next_check = || Reply::from(producer.receive().unwrap()).bodies();
    assert_eq!([(); 3].map(|()| next_check().len()), [1; 3]);

    assert!(error_of(&mut broker.command(&format!("transaction commit {}", ids[1]))).contains("--yes"));
    broker.json_of(&format!("transaction commit {} --yes", ids[1]));
    broker.json_of(&format!("transaction rollback {} --yes", ids[2]));
    // By the id of its copy, as Java's operators know it.
    let copies = client.read_queue("TRANS_CHECK_MAX_TIME_TOPIC", 0);
    broker.json_of(&format!(
        "transaction recheck {}",
        copies.iter().find(|copy| copy.body == b"again").unwrap().offset_id
    ));
    assert_eq!(next_check(), ["again"]);

    assert!(
        error_of(&mut broker.command(&format!("transaction commit {} --yes", ids[2]))).contains("no message")
    );
    assert_eq!(client.pull(pull("t", 0, 0)).bodies(), ["committed"]);
    assert_eq!(
        (states().len(), Scrape::of(&broker.http).sum("rocketmq_half_messages topic=t")),
        (1, Some(1.0))
    );
    ["committed the", "rolled back the", "asked again about the"]
        .iter()
        .for_each(|done| await_log(&broker, done));
}

#[test]
fn the_log_can_be_json() {
    let broker = Broker::start_in(scratch(), &["--log-format", "json"]);
    set(&broker, "autoCreateTopicEnable=false").ok();
    eventually("it is logged", || broker.log().ends_with("}\n"));
    let line: serde_json::Value = serde_json::from_str(broker.log().lines().last().unwrap()).unwrap();
    assert_eq!([&line["level"], &line["message"]], ["INFO", "set autoCreateTopicEnable to \"false\""]);
    assert!(line["by"].as_str().unwrap().starts_with("127.0.0.1:"));
}
