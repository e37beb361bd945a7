//! `hypergol message`, and the errors of the commands that talk to a broker.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::Value;

use crate::support::*;

#[test]
fn a_message_goes_through_and_its_text_stays_text() {
    let broker = Broker::start();
    let run = |args: &[&str]| stdout_of(hypergol(args).args(["-n", &broker.namesrv]));
    let sent = run(&[
        "message",
        "send",
        "greetings",
        "hi\x1b[2J\n中",
        "--tag",
        "a",
        "--key",
        "k1",
        "--key",
        "k2",
        "-p",
        "x=y=z",
    ]);
    assert!(sent.starts_with("sent to greetings queue "), "{sent}");

    let table = run(&["message", "tail", "greetings", "--no-follow"]);
    assert!(table.starts_with("STORED") && table.ends_with("  hi\\u{1b}[2J\\n中\n"), "{table}");
    let json: Value =
        serde_json::from_str(&run(&["message", "tail", "greetings", "--count", "1", "--format", "json"]))
            .unwrap();
    assert_eq!(
        [&json["body"], &json["properties"]["KEYS"], &json["properties"]["x"]],
        ["hi\x1b[2J\n中", "k1 k2", "y=z"]
    );
}

#[test]
fn tail_follows_the_lines_that_send_reads_and_inflates_compressed_bodies() {
    let broker = Broker::start();
    let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    zlib.write_all(b"squeezed").unwrap();
    broker
        .with_topic("lines", 1)
        .send(SendMessage { sys_flag: 1, ..message("lines", 0, "") }, zlib.finish().unwrap())
        .ok();
    let mut tail = Process(
        hypergol(&["message", "tail", "lines", "-n", &broker.namesrv])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let mut bodies = BufReader::new(tail.0.stdout.take().unwrap())
        .lines()
        .map(|line| line.unwrap().rsplit(' ').next().unwrap().to_owned());
    assert_eq!(bodies.by_ref().take(2).collect::<Vec<_>>(), ["BODY", "squeezed"]);

    let mut send = hypergol(&["message", "send", "lines", "-n", &broker.namesrv]);
    let mut send = Process(send.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap());
    send.0.stdin.take().unwrap().write_all(b"one\r\n\ntwo").unwrap();
    assert!(send.0.wait().unwrap().success());
    assert_eq!(bodies.take(2).collect::<Vec<_>>(), ["one", "two"]);
}

#[test]
fn failures_exit_non_zero_and_say_why() {
    let broker = Broker::start();
    let namesrv = broker.namesrv.clone();
    let error = |args: &[&str]| error_of(hypergol(args).args(["-n", &namesrv]));
    assert!(error(&["message", "tail", "nothing"]).contains("does not exist"));
    assert!(error(&["message", "send", "a b", "x"]).contains("code 29"));
    assert!(
        error(&["bench", "--size", "5MiB", "--in-flight", "1", "--warmup", "0s", "--duration", "50ms"])
            .contains("sends refused with code 13")
    );
    broker.stop();
    assert!(error(&["bench"]).contains("is the broker running there?"));
}
