//! What must stay bounded, and what must get through, when the broker is busy.

use std::process::Stdio;

use crate::support::*;

#[test]
fn memory_and_open_files_are_flat_over_100_000_connections() {
    let broker = Broker::start();
    let mut keeper = broker.with_topic("t", 2);
    keeper.pull(pull("t", 0, 0));
    let (files, beat) = (broker.open_files(), heartbeat("c", "churn", "t", "*"));
    let churn = |count: usize| {
        for number in 0..count {
            let mut client = broker.client();
            // Each leaves a parked pull behind, and some a membership too.
            client
                .start(
                    request::PULL_MESSAGE,
                    &PullMessage::long_poll("readers", "t", number as i32 / 2 % 2, 0),
                    &[],
                )
                .unwrap();
            if number % 10 == 0 {
                client.start(request::HEART_BEAT, &(), &beat).unwrap();
            }
            client.max_offset("t", 0).unwrap();
            // A reset leaves no TIME_WAIT, which would use up the machine's ports.
            rustix::net::sockopt::set_socket_linger(client.socket(), Some(std::time::Duration::ZERO))
                .unwrap();
        }
        eventually("the sockets are closed", || broker.open_files() <= files);
        broker.resident_bytes()
    };
    let (before, after) = (churn(20_000), churn(100_000));
    assert!(after < before + (6 << 20), "from {before} to {after} bytes");
}

#[test]
fn a_consumer_that_never_reads_pins_a_bounded_amount() {
    let broker = Broker::start();
    let mut producer = broker.with_topic("t", 1);
    (0..32).for_each(|_| _ = producer.send(message("t", 0, ""), vec![7; 30_000]).ok());
    let mut stalled = broker.client();
    (0..200).for_each(|_| _ = stalled.start(request::PULL_MESSAGE, &pull("t", 0, 0), &[]).unwrap());
    assert_eq!(producer.read_queue("t", 0).len(), 32);
    let replies: Vec<Reply> = (0..200).map(|_| stalled.receive().unwrap().into()).collect();
    let deferred: Vec<_> =
        replies.iter().filter(|reply| reply.code == response::PULL_RETRY_IMMEDIATELY).collect();
    assert!(!deferred.is_empty() && deferred.iter().all(|reply| reply.number("nextBeginOffset") == 0));
}

/// How long the hop takes is measured by the benchmark. This checks that it is not starved.
#[test]
fn requests_get_through_to_a_core_that_is_never_idle() {
    let broker = Broker::start_in(scratch(), &["--flush", "async"]);
    let flood = [
        "bench",
        "-n",
        &broker.namesrv,
        "--topic=flood",
        "--duration",
        "1h",
        "--consume",
        "none",
        "--in-flight",
        "4096",
        "--size",
        "16",
    ];
    let mut flood = Process(hypergol(&flood).stdout(Stdio::null()).spawn().unwrap());
    let mut client = broker.with_topic("quiet", 2);
    eventually("the flood has begun", || client.max_offset("flood", 0).unwrap() > 1000);
    for number in 0..100 {
        assert_eq!(
            client.send(message("quiet", number % 2, ""), "x").ok().number("queueOffset"),
            i64::from(number / 2)
        );
    }
    assert!(flood.0.try_wait().unwrap().is_none());
}
