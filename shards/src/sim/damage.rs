//! What the fuzzer does to a shard's files. Whatever the edits, no pull may return a wrong message.

use std::time::Duration;

use super::{Rig, append_with, bodies, commit};
use crate::*;

const MESSAGES: usize = 24;

fn body(number: usize) -> Vec<u8> {
    vec![number as u8; 900]
}

/// Applies `edits`, six bytes each, to the files that end in `suffix`, and then reads everything.
pub fn tamper_and_read(suffix: &str, edits: &[u8]) {
    let Some((&[flags], edits)) = edits.split_first_chunk() else { return };
    let mut rig = Rig::new(1, Flush::Async);
    rig.config.segment_bytes = 24 << 10;
    rig.start().unwrap();
    let (queue, group) = (rig.queue("t", 0), rig.group("g"));
    rig.ask(append_with(queue, b"timer", "", Some((Sort::Timer, i64::MAX - 1))));
    for number in 0..MESSAGES {
        rig.ask(append_with(queue, &body(number), "KEYS\x01key", None));
        rig.ask(commit(group, queue, number as u64, false));
    }
    rig.run_for(Duration::from_millis(50));
    if flags & 1 == 0 {
        rig.stop().unwrap()
    } else {
        rig.kill()
    }
    if flags & 2 != 0 && suffix == ".log" {
        rig.disk.names(".index").iter().for_each(|name| rig.disk.delete(name));
    }

    let names = rig.disk.names(suffix);
    for &[file, high, low, action, value, len] in edits.as_chunks().0 {
        rig.disk.tamper(&names[usize::from(file) % names.len()], |bytes| {
            let at = usize::from(u16::from_be_bytes([high, low])) % (bytes.len() + 1);
            let end = bytes.len().min(at + usize::from(len) * if action & 4 == 0 { 1 } else { 512 });
            match action % 4 {
                0 => bytes[at..end].iter_mut().for_each(|byte| *byte ^= value),
                1 => bytes[at..end].fill(value),
                2 => bytes.copy_within(at..end, (usize::from(value) * 512).min(at)),
                _ => bytes.truncate(at),
            }
        });
    }
    let survey = rig.survey();
    match rig.start() {
        Ok(()) => {}
        Err(StoreError::Damaged { .. }) => {
            return assert!(!survey.damage.is_empty(), "verify must find what stops a start");
        }
        Err(error) => panic!("{error}"),
    }
    for offset in rig.bounds(queue).chain(rig.bounds(queue)) {
        if let Ok(pulled) = rig.pull(queue, offset) {
            assert!(
                bodies(&pulled)
                    .into_iter()
                    .zip(offset as usize..)
                    .all(|(found, number)| found == body(number))
            );
        }
    }
    let query = KeyQuery {
        topic: queue.topic,
        kind: KeyKind::Key,
        key: "key".into(),
        times_ms: 0..=i64::MAX,
        max_messages: 64,
    };
    rig.ask(Request::Query(query));
}

/// The rows of a state record, which only a checksum guards otherwise.
pub fn read_rows(record: &[u8]) {
    assert!(journal::rows(record).count() <= record.len());
}

#[test]
fn random_damage_never_yields_a_wrong_message() {
    let mut rng = fastrand::Rng::with_seed(1);
    for suffix in [".log", ".index"].repeat(100) {
        tamper_and_read(suffix, &(0..1 + 6 * rng.usize(1..4)).map(|_| rng.u8(..)).collect::<Vec<_>>());
    }
}
