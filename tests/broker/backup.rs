//! Backups of a running broker.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};

use serde_json::Value;

use crate::support::http::Scrape;
use crate::support::*;

fn store(verb: &str, backup: &Path, data: &Path) -> Command {
    let mut command = hypergol(&["store", verb, "--format", "json"]);
    command.arg(backup).arg("--data").arg(data);
    command
}

fn result_of(mut command: Command) -> Value {
    serde_json::from_str(&stdout_of(&mut command)).unwrap()
}

fn body(number: i64) -> String {
    format!("{number:>20}").repeat(1500)
}

#[test]
fn a_backup_under_load_and_retention_is_one_moment_and_restores_on_one_core() {
    let (broker, backup) =
        (Broker::start_in(scratch(), &["--segment-size", "16MiB", "--retention", "3s"]), scratch());
    let mut client = broker.with_topic("t", 2);
    client.send(message("t", 0, &encoded("TIMER_DELAY_SEC=3600")), "carried").ok();
    client.join("c", "g", "t");
    let (acknowledged, is_done) = (AtomicI64::new(0), AtomicBool::new(false));
    let (at, data) = (&broker.at, broker.data.path());
    let least = std::thread::scope(|scope| {
        // Each send waits for the one before, on the other shard, so only a prefix of them is a true moment.
        scope.spawn(|| {
            let mut client = at.client();
            for number in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                client.send(message("t", (number % 2) as i32, ""), body(number)).ok();
                client.commit("g", "t", (number % 2) as i32, number / 2).ok();
                acknowledged.store(number + 1, Ordering::Relaxed);
            }
        });
        let backups = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let mut least = 0;
            for _ in 0..2 {
                let first = client.min_offset("t", 0).unwrap();
                eventually("retention has dropped more", || client.min_offset("t", 0).unwrap() > first);
                least = acknowledged.load(Ordering::Relaxed);
                result_of(store("backup", backup.path(), data));
            }
            least
        }));
        is_done.store(true, Ordering::Relaxed);
        backups.unwrap()
    });

    let restored = scratch();
    let report = result_of(store("restore", backup.path(), restored.path()));
    let restored = Broker::start_in(restored, &["--cores", &cores(1)]);
    let mut client = restored.client();
    let ends = [0, 1].map(|queue| client.max_offset("t", queue).unwrap());
    assert!(ends[0] + ends[1] >= least && matches!(ends[0] - ends[1], 0 | 1), "{ends:?} after {least}");
    for queue in 0..2 {
        let (end, row) = (ends[queue as usize], &report["queues"][queue as usize]);
        assert_eq!((&row["queue"], &row["max"]), (&format!("t queue {queue}").into(), &end.into()));
        let mut offset = client.min_offset("t", queue).unwrap();
        assert!(offset < end && matches!(end - client.committed("g", "t", queue).unwrap(), 1 | 2));
        while offset < end {
            for found in client.pull(pull("t", queue, offset)).ok().bodies() {
                assert!(found == body(2 * offset + i64::from(queue)), "offset {offset} of queue {queue}");
                offset += 1;
            }
        }
    }
    assert_eq!(Scrape::of(&restored.http).sum("rocketmq_timing_messages topic=t"), Some(1.0));
}

#[test]
fn a_later_backup_adds_only_what_is_new_and_a_changed_one_is_refused() {
    let (broker, backup) = (Broker::start(), scratch());
    let mut client = broker.with_topic("t", 1);
    (0..100).for_each(|number| drop(client.send(message("t", 0, ""), body(number)).ok()));
    let first = result_of(store("backup", backup.path(), broker.data.path()));
    client.send(message("t", 0, ""), "last").ok();
    let second = result_of(store("backup", backup.path(), broker.data.path()));
    assert!(
        first["copied_bytes"].as_u64() > Some(3_000_000) && second["copied_bytes"].as_u64() < Some(10_000),
        "{first} {second}"
    );

    let other = Broker::start();
    assert!(error_of(&mut store("backup", backup.path(), other.data.path())).contains("holds the backup of"));
    assert!(
        error_of(&mut store("backup", other.data.path(), broker.data.path())).contains("is a data folder")
    );
    assert!(
        error_of(&mut store("restore", backup.path(), other.stop().path()))
            .contains("holds a broker's data already")
    );

    let copy = backup
        .path()
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .max_by_key(|path| path.metadata().unwrap().len())
        .unwrap();
    let flip = || {
        let mut bytes = std::fs::read(&copy).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        std::fs::write(&copy, bytes).unwrap();
    };
    let restored = scratch();
    flip();
    assert!(error_of(&mut store("restore", backup.path(), restored.path())).contains("has changed since"));
    assert!(error_of(&mut serve(restored.path(), &[])).contains("did not finish"));
    flip();
    result_of(store("restore", backup.path(), restored.path()));
    assert_eq!(Broker::start_in(restored, &[]).client().pull(pull("t", 0, 100)).bodies(), ["last"]);
}
