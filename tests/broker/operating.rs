//! `hypergol topic`, `group`, `message` and `cluster`, on our broker and on Apache's.

use serde_json::{Value, json};

use crate::support::*;

on_both_brokers! {
    a_topic_is_created_described_changed_and_deleted,
    a_group_is_described_moved_and_deleted,
    a_message_is_found_by_its_ids_its_key_and_its_offset,
    dead_letters_are_redriven_once,
    the_cluster_has_a_status,
}

fn column(rows: &Value, name: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

fn a_topic_is_created_described_changed_and_deleted(at: &Endpoints) {
    at.json_of("topic create shelves --queues 3 --attribute message.type=FIFO");
    assert!(error_of(&mut at.command("topic create shelves")).contains("already"));
    let mut client = at.client();
    client.send(message("shelves", 1, ""), "x").ok();
    client.await_end("shelves", 1, 1);
    let topic = at.json_of("topic describe shelves");
    assert_eq!((&topic["messages"], column(&topic["queues"], "max")), (&json!(1), json!([0, 1, 0])));

    at.json_of("topic update shelves --permission read-only");
    let listed = stdout_of(&mut at.command("topic list"));
    let row = listed.lines().find(|line| line.starts_with("shelves")).unwrap();
    assert_eq!(
        row.split_whitespace().collect::<Vec<_>>(),
        ["shelves", "broker-a", "3", "3", "read-only", "message.type=FIFO"]
    );
    assert!(
        listed.starts_with("TOPIC")
            && listed.find("PERMISSION") == row.find("read-only")
            && !listed.contains("TBW102"),
        "{listed}"
    );

    assert!(error_of(&mut at.command("topic update shelves --queues 1")).contains("--yes"));
    assert!(error_of(&mut at.command("topic delete shelves")).contains("with its 1 messages; pass --yes"));
    at.json_of("topic delete shelves --yes");
    assert!(error_of(&mut at.command("topic describe shelves")).contains("does not exist"));
    assert!(at.namesrv_client().route("shelves").unwrap().is_empty());
}

fn a_group_is_described_moved_and_deleted(at: &Endpoints) {
    let mut client = at.with_topic("parcels", 2);
    (0..5).for_each(|number| drop(client.send(message("parcels", 0, ""), number.to_string()).ok()));
    client.await_end("parcels", 0, 5);
    at.json_of("group create couriers");
    client.commit("couriers", "parcels", 0, 2).ok();
    let group = at.json_of("group describe couriers");
    assert_eq!(
        [&group["state"], &group["lag"], &column(&group["queues"], "offset")],
        [&json!("offline"), &json!(3), &json!([2, 0])]
    );
    assert_eq!(at.json_of("topic describe parcels")["groups"], json!([{ "group": "couriers", "lag": 3 }]));

    assert!(
        error_of(&mut at.command("group seek couriers --to end")).contains("repeat 0 messages and skip 3")
    );
    assert_eq!(column(&at.json_of("group seek couriers --to end --yes"), "to"), json!([5, 0]));
    assert_eq!(column(&at.json_of("group seek couriers --topic parcels --to 1h --yes"), "to"), json!([0, 0]));
    at.json_of("group pause couriers");
    let listed = at.json_of("group list");
    let row = listed.as_array().unwrap().iter().find(|row| row["group"] == "couriers").unwrap();
    assert_eq!([&row["state"], &row["lag"]], [&json!("paused"), &json!(5)]);

    at.json_of("group delete couriers --yes");
    for verb in ["describe", "pause", "describe"] {
        assert!(error_of(&mut at.command(&format!("group {verb} couriers"))).contains("does not exist"));
    }
}

fn a_message_is_found_by_its_ids_its_key_and_its_offset(at: &Endpoints) {
    let mut client = at.with_topic("letters", 1);
    let sent = at.json_of("message send letters hello --key k1 --key k2");
    client.await_end("letters", 0, 1);
    let [id, offset_id] = ["id", "offset_id"].map(|name| sent[name].as_str().unwrap());
    eventually("Java has indexed it", || {
        at.command("message find letters k1").output().unwrap().status.success()
    });
    for line in [
        format!("get letters {offset_id}"),
        "get letters --queue 0 --offset 0".into(),
        format!("find letters {id}"),
        "find letters k2 --since 1h".into(),
    ] {
        assert_eq!(at.json_of(&format!("message {line}"))["body"], "hello", "{line}");
    }
    for (line, cause) in [
        ("find letters k3", "no message"),
        ("find letters k1 --until 1h", "no message"),
        ("get letters --queue 0 --offset 1", "no message"),
        ("get letters 12", "not an offset id"),
    ] {
        assert!(error_of(&mut at.command(&format!("message {line}"))).contains(cause), "{line}");
    }
}

fn dead_letters_are_redriven_once(at: &Endpoints) {
    let mut client = at.with_topic("claims", 1);
    client.join("c", "clerks", "claims");
    // It must not become a half again.
    let half = client.send_half("claims", 0, "claim");
    client.decide(&half, 8);
    let original = client.await_message("claims", 0, 0);
    client.give_back("clerks", "claims", &original.offset_id, -1);
    client.await_end("%DLQ%clerks", 0, 1);

    assert_eq!([(); 2].map(|()| at.json_of("message redrive clerks --yes")[0]["redriven"].clone()), [1, 0]);
    let again = client.await_message("%RETRY%clerks", 0, 0);
    assert_eq!(
        (&again.body[..], again.origin.reconsume_times, &*again.properties["RETRY_TOPIC"]),
        (&b"claim"[..], 0, "claims")
    );
    assert_eq!(again.properties["UNIQ_KEY"], original.properties["UNIQ_KEY"]);
}

fn the_cluster_has_a_status(at: &Endpoints) {
    // The first name server is down.
    let mut command = hypergol(&["cluster", "status", "--format", "json"]);
    let status: Value = serde_json::from_str(&stdout_of(
        command.env("NAMESRV_ADDR", format!("127.0.0.1:{};{}", free_port(), at.namesrv)),
    ))
    .unwrap();
    let version = if at.is_java { "V5_5_1" } else { concat!("hypergol ", env!("CARGO_PKG_VERSION")) };
    assert_eq!(
        ["broker", "address", "state", "version", "permission"].map(|name| &status[0][name]),
        ["broker-a", &at.broker, "up", version, "read-write"]
    );
    assert!(error_of(&mut at.command("cluster status --broker other")).contains("no broker named other"));
}

#[test]
fn every_command_has_an_example_and_is_completed() {
    let script = stdout_of(&mut hypergol(&["completions", "bash"]));
    for noun in ["topic", "group", "message", "transaction", "cluster", "store"] {
        let help = stdout_of(&mut hypergol(&[noun, "--help"]));
        let lines = help
            .lines()
            .skip_while(|line| *line != "Commands:")
            .skip(1)
            .take_while(|line| !line.starts_with("  help"));
        let verbs: Vec<_> = lines
            .filter(|line| !line.starts_with("   "))
            .filter_map(|line| line.split_whitespace().next())
            .collect();
        assert!(verbs.len() >= 2, "{help}");
        for verb in verbs {
            assert!(
                stdout_of(&mut hypergol(&[noun, verb, "--help"]))
                    .contains(&format!("\n  hypergol {noun} {verb}")),
                "{noun} {verb}"
            );
            assert!(script.lines().any(|line| line.contains(&format!("{noun},{verb})"))), "{noun} {verb}");
        }
    }
}
