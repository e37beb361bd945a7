//! `hypergol bench`. What it measures is not judged here, only that it measures and checks the right things.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal};
use serde_json::Value;

use crate::support::security::{certificate, secured};
use crate::support::*;

fn bench(broker: &Broker, flags: &[&str]) -> Command {
    let mut command =
        hypergol(&["bench", "-n", &broker.namesrv, "--warmup=0s", "--duration=500ms", "--format=json"]);
    command.args(flags);
    command
}

fn report_of(command: &mut Command) -> Value {
    serde_json::from_str(&stdout_of(command)).unwrap()
}

fn has_topic(broker: &Broker, topic: &str) -> bool {
    broker.client().pull(pull(topic, 0, 0)).code != response::TOPIC_NOT_EXIST
}

#[test]
fn it_verifies_what_it_sent_in_each_mode() {
    let (broker, both_cores) = (Broker::start(), cores(2));
    let mut client = broker.with_topic("t", 16);
    let modes: [&[&str]; 9] = [
        &["--kind=delayed", "--delay=200ms"],
        &["--kind=transactional", "--lookups=20"],
        &["--kind=ordered", "--consume=live"],
        &["--kind=retried", "--rate=1000"],
        &[],
        &["--batch=8", "--header=binary"],
        &["--rate=100", "--consume=live", "--in-flight=1000"],
        &["--cores", &both_cores, "--connections=5", "--queues=7"],
        &["--cores", &both_cores, "--connections=1", "--consume=live"],
    ];
    let mut stored = 0;
    for flags in modes {
        // A busy machine may fall behind a rate, which fails the run but leaves its report.
        let output = bench(&broker, flags).arg("--topic=t").output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let total: i64 = (0..16).map(|queue_id| client.max_offset("t", queue_id).unwrap()).sum();
        assert!(total > stored && report["verified"] == total - stored, "{report}");
        assert_eq!(report["faults"], serde_json::json!({}));
        assert!(report["loads"][0]["sent"]["latency_us"]["p50"].as_f64().unwrap() > 0.0);
        stored = total;
    }
    assert!(has_topic(&broker, "%RETRY%t"));
}

#[test]
fn a_filter_delivers_one_in_a_hundred_of_a_backlog() {
    let broker = Broker::start();
    for filter in ["--filter=tag", "--filter=sql"] {
        let report = report_of(&mut bench(&broker, &[filter, "--backlog=400KiB", "--only-drain"]));
        assert_eq!((&report["verified"], &report["backlog"]["messages"]), (&32.into(), &3200.into()));
    }
}

#[test]
fn loads_a_replay_and_admin_requests_run_side_by_side_and_leave_no_topic() {
    let broker = Broker::start();
    let flags =
        ["--in-flight=1", "--with=--kind retried --in-flight 1", "--backlog=4KiB", "--admin-topics=3"];
    let report = report_of(bench(&broker, &flags).args(["--with", "--kind ordered --queues 2"]));
    assert!(report["backlog"]["messages"].as_u64() > Some(32), "the backlog is read again: {report}");
    assert!(report["admin"]["messages"].as_u64() >= Some(8), "{report}");
    assert_eq!(report["loads"].as_array().unwrap().len(), 3);
    for load in report["loads"].as_array().unwrap() {
        let topic = load["load"]["topic"].as_str().unwrap();
        assert!(load["consumed"]["messages"].as_u64() > Some(0), "{report}");
        assert!(!has_topic(&broker, topic) && !has_topic(&broker, &format!("%RETRY%{topic}")));
    }
    report_of(&mut bench(&broker, &["--topic=kept", "--keep", "--in-flight=1"]));
    assert!(has_topic(&broker, "kept"));
}

#[test]
fn an_interrupted_run_deletes_its_topic() {
    let broker = Broker::start();
    let mut command = hypergol(&["bench", "-n", &broker.namesrv, "--topic=t", "--rate=100", "--duration=1h"]);
    let mut run = Process(command.stderr(Stdio::null()).spawn().unwrap());
    eventually("it sends", || broker.client().max_offset("t", 0).unwrap() > 0);
    rustix::process::kill_process(Pid::from_child(&run.0), Signal::INT).unwrap();
    assert_eq!(run.0.wait().unwrap().code(), Some(1));
    assert!(!has_topic(&broker, "t"));
}

#[test]
fn it_signs_and_encrypts_and_checks_the_certificate() {
    let ((ours, flags), (strangers, _)) = (certificate(), certificate());
    let (_users, broker) = secured(&[&flags[0], &flags[1]]);
    let trusting = |folder: &Path, size| {
        let mut command = bench(&broker, &["--access-key=root", "--in-flight=8", size]);
        command.env("HYPERGOL_SECRET_KEY", "root-secret").arg("--tls-ca").arg(folder.join("cert.pem"));
        command
    };
    for size in ["--size=16B", "--size=1MiB"] {
        assert!(report_of(&mut trusting(ours.path(), size))["verified"].as_u64() >= Some(32));
    }
    assert!(error_of(&mut trusting(strangers.path(), "--size=16B")).contains("certificate"));
}

fn compare(out: &Path, flags: &[&str]) -> (String, Value) {
    let table = stdout_of(hypergol(&["bench", "compare"]).args(flags).arg("--out").arg(out));
    (table, serde_json::from_slice(&std::fs::read(out.join("comparison.json")).unwrap()).unwrap())
}

#[test]
fn a_comparison_of_running_brokers_becomes_a_table_and_a_page() {
    let ([first, second], out) = ([Broker::start(), Broker::start()], scratch());
    let brokers = [format!("--broker=<b>old={}", first.namesrv), format!("--broker=new={}", second.namesrv)];
    let flags = [&brokers[0], &brokers[1], "--shrink=10", "--runs=2", "core/single", "sweep/1000"];
    let (table, json) = compare(out.path(), &flags);
    let figure = &json["rows"][0]["figures"][0];
    let median =
        |side: usize| (0..2).map(|run| figure["values"][side][run].as_f64().unwrap()).sum::<f64>() / 2.0;
    let ratio = table.lines().find(|line| line.contains("core/single")).unwrap().split('|').nth(5).unwrap();
    let ratio: f64 = ratio.trim().trim_end_matches('x').replace(',', "").parse().unwrap();
    assert!((ratio - median(0) / median(1)).abs() <= 0.005 * ratio.max(1.0) + 1e-9, "{table}");

    let page = out.path().join("report.html");
    let drawn = std::fs::read_to_string(&page).unwrap();
    assert!(drawn.contains("<polyline") && drawn.contains("&lt;b&gt;old") && !drawn.contains("<b>"));
    std::fs::remove_file(&page).unwrap();
    assert_eq!(stdout_of(hypergol(&["bench", "report"]).arg(out.path().join("comparison.json"))), table);
    assert!(page.exists());

    assert!(error_of(&mut hypergol(&["bench", "compare", &brokers[0]])).contains("twice"));
    let needs_a_rival = ["bench", "compare", &brokers[0], &brokers[1], "restart"];
    assert!(error_of(&mut hypergol(&needs_a_rival)).contains("needs --rival"));
}

#[test]
fn a_comparison_starts_kills_and_removes_its_own_brokers() {
    let (out, data, both_cores) = (scratch(), scratch(), cores(2));
    let rival = out.path().join("twin.sh");
    let serve = r#"serve --data "$DATA" --namesrv-port "$NAMESRV_PORT" --port "$PORT" --http-port 0"#;
    let script = format!(
        "#!/bin/sh\n[ $1 = describe ] && exec echo a twin\nexec {:?} {serve}\n",
        env!("CARGO_BIN_EXE_hypergol")
    );
    // Through a child, so that no test that forks meanwhile holds the script open for writing.
    stdout_of(Command::new("sh").args(["-c", r#"printf %s "$1" >"$0""#]).arg(&rival).arg(script));
    std::fs::set_permissions(&rival, std::fs::Permissions::from_mode(0o700)).unwrap();
    let (broker_core, load_core) = both_cores.split_once(',').unwrap();
    let places = [rival.to_str().unwrap(), data.path().to_str().unwrap(), broker_core, load_core];
    let flags =
        ["--rival", "--data", "--broker-cores", "--cores"].into_iter().zip(places).flat_map(<[_; 2]>::from);
    let flags: Vec<_> = flags.chain(["--shrink=200", "--runs=1", "restart", "memory/single"]).collect();
    let (_, json) = compare(out.path(), &flags);

    let names: Vec<_> = json["rows"].as_array().unwrap().iter().map(|row| &row["name"]).collect();
    assert_eq!(names, ["core/single", "memory/single", "restart/5gb"]);
    for run in json["rows"][2]["runs"].as_array().unwrap() {
        assert!(run[0]["report"]["verified"].as_u64() >= Some(25_000_000 / 1024), "{run}");
        assert!(run[0]["extra"]["restart"].as_f64() > Some(0.0));
    }
    assert!(
        json["settings"].to_string().contains("a twin") && json["settings"].to_string().contains("256MiB")
    );
    assert_eq!(data.path().read_dir().unwrap().count(), 0);
}
