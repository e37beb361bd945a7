//! Apache's unmodified Java clients. The scenarios are in `tests/java/client`.

use std::process::Command;

use crate::support::java::{self, JavaBroker};
use crate::support::*;

/// Returns what the client saw, one sorted line for each observation.
fn run_scenarios(at: &Endpoints, version: &str, header_format: &str) -> Vec<String> {
    let (home, jars) = (scratch(), java::classpath("client", version));
    let sources = java::source("client").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut javac = Command::new("javac");
    // The manual pull consumer is deprecated, and Apache's jars name others that they lack.
    javac
        .args([
            "-Xlint:all,-deprecation,-path,-processing",
            "-Werror",
            "-encoding",
            "UTF-8",
            "-cp",
            &jars,
            "-d",
        ])
        .arg(home.path());
    stdout_of(
        javac.args(sources.filter(|path| path.extension().is_some_and(|extension| extension == "java"))),
    );

    let mut jvm = java::jvm(&home, &format!("{}:{jars}", home.path().display()));
    jvm.arg(format!("-Drocketmq.serialize.type={header_format}")).args(["Main", &at.namesrv, &at.broker]);
    let mut seen: Vec<String> =
        stdout_of(&mut jvm).lines().filter_map(|line| line.strip_prefix("saw ")).map(String::from).collect();
    seen.sort();
    seen
}

fn both_brokers_look_the_same_to(version: &str) {
    let expected = run_scenarios(&JavaBroker::start().at, version, "JSON");
    assert!(!expected.is_empty());
    for header_format in ["JSON", "ROCKETMQ"] {
        let seen = run_scenarios(&Broker::start(), version, header_format);
        let differing: Vec<_> = expected.iter().zip(&seen).filter(|(java, ours)| java != ours).collect();
        assert!(differing.is_empty() && seen.len() == expected.len(), "Java's, then ours: {differing:#?}");
    }
}

#[test]
fn java_client_5() {
    both_brokers_look_the_same_to("5.5.1");
}

#[test]
fn java_client_4() {
    both_brokers_look_the_same_to("4.9.8");
}
