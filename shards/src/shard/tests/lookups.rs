//! Finding messages by handle and by key.

use hypergol_remoting::record::records;

use super::*;
use crate::index::keys::KeyHash;

fn found(
    rig: &mut Rig,
    topic: TopicId,
    key: &str,
    times_ms: std::ops::RangeInclusive<i64>,
    max_messages: usize,
) -> Vec<(i64, Vec<u8>)> {
    let query = KeyQuery { topic, kind: KeyKind::Key, key: key.to_owned().into(), times_ms, max_messages };
    let Outcome::Found(found) = rig.ask(Request::Query(query)) else { panic!("the query failed") };
    records(&found.concat())
        .map(Result::unwrap)
        .map(|record| (record.store_ms, record.body.to_vec()))
        .collect()
}

#[test]
fn only_the_start_of_a_real_record_is_a_handle_even_if_a_body_imitates_one() {
    let mut rig = Rig::started(1, Flush::Sync);
    let queue = rig.queue("t", 0);
    rig.send(queue, b"real");
    let imitation = rig.pull(queue, 0).unwrap().records.concat();
    rig.send(queue, &imitation);
    let stored = rig.pull(queue, 0).unwrap().records.concat();
    let real: Vec<u64> = records(&stored).map(|record| record.unwrap().log_offset).collect();
    for _ in ["from memory", "from the disk"] {
        let candidates = (real[0] - 8300..real[1] + 1000).chain([u64::MAX >> 1]);
        let served = candidates.filter(|&handle| {
            matches!(rig.ask(Request::Fetch { handle: Handle(handle), or_held: true }), Outcome::Found(_))
        });
        assert_eq!(served.collect::<Vec<_>>(), real);
        rig.stop().unwrap();
        rig.start().unwrap();
    }
}

#[test]
fn a_key_with_the_same_hash_is_no_hit() {
    let mut seen = std::collections::HashMap::new();
    let mut collisions = (0..).filter_map(|number: u32| {
        let key = number.to_string();
        seen.insert(KeyHash::of(key.as_bytes()).within(TopicId(0)), key.clone()).zip(Some(key))
    });
    let (first, second) = collisions.next().unwrap();
    let mut rig = Rig::started(1, Flush::Sync);
    let queue = rig.queue("t", 0);
    rig.ask(append_with(queue, b"x", &format!("KEYS\x01{first}\x02TAGS\x01{second}"), None));
    assert_eq!([first, second].map(|key| found(&mut rig, queue.topic, &key, 0..=i64::MAX, 9).len()), [1, 0]);
}

#[test]
fn a_query_gives_the_newest_in_its_time_range_from_sealed_open_and_rebuilt_indexes() {
    let (mut rig, mut rng) = (Rig::started(1, Flush::Sync), fastrand::Rng::with_seed(1));
    let (queue, other) = (rig.queue("t", 0), rig.queue("other", 0));
    for number in 0..300 {
        rig.run_for(rng.u32(..3) * MS);
        let keys = format!("KEYS\x01all k{} all", number % 7);
        [queue, other]
            .into_iter()
            .for_each(|queue| _ = rig.ask(append_with(queue, &body(number, 300), &keys, None)));
    }
    let mut stored = Vec::new();
    while stored.len() < 300 {
        let pulled = rig.pull(queue, stored.len() as u64).unwrap().records.concat();
        stored.extend(
            records(&pulled).map(Result::unwrap).map(|record| (record.store_ms, record.body.to_vec())),
        );
    }
    for _ in ["as written", "rebuilt"] {
        for _ in 0..100 {
            let (begin_ms, key) = (rng.i64(stored[0].0 - 9..stored[299].0 + 9), rng.usize(..8));
            let times_ms = begin_ms..=begin_ms + rng.i64(0..400);
            let in_range = stored
                .iter()
                .enumerate()
                .rev()
                .filter(|(number, (time, _))| times_ms.contains(time) && (key == 7 || number % 7 == key));
            let expected: Vec<_> = in_range.take(20).map(|(_, message)| message.clone()).collect();
            let key = if key == 7 { "all".into() } else { format!("k{key}") };
            assert_eq!(found(&mut rig, queue.topic, &key, times_ms, 20), expected);
        }
        rig.kill();
        rig.disk.names(".index").iter().for_each(|name| rig.disk.delete(name));
        rig.start().unwrap();
    }
}
