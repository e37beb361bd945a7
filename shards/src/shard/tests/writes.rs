use super::*;

#[test]
fn sends_that_gather_share_one_write() {
    let mut rig = Rig::started(1, Flush::Sync);
    let queue = rig.queue("t", 0);
    rig.send(queue, b"opens the segment");
    rig.run_for(1000 * MS);
    let before = rig.disk.volume.borrow().writes;
    let requests: Vec<_> = (0..100).map(|number| rig.submit(append(queue, &body(number, 20), ""))).collect();
    for (request, offset) in requests.into_iter().zip(1..) {
        assert!(matches!(rig.answer(request), Outcome::Stored(stored) if stored.queue_offset == offset));
    }
    assert!(rig.disk.volume.borrow().writes - before <= 2);
}

#[test]
fn an_unconfirmed_offset_is_durable_within_100_ms() {
    let mut rig = Rig::started(1, Flush::Sync);
    let (queue, group) = (rig.queue("t", 0), rig.group("g"));
    fill(&mut rig, queue, 3, 20);
    rig.run_for(1000 * MS);
    rig.ask(commit(group, queue, 2, false));
    rig.run_for(100 * MS);
    rig.cut_power();
    rig.start().unwrap();
    assert_eq!(rig.offset_of(group, queue), Some(2));
}

#[test]
fn async_mode_loses_nothing_to_a_kill_and_nothing_older_than_500_ms_to_a_power_cut() {
    for seed in 0..10 {
        let mut rig = Rig::started(seed, Flush::Async);
        let queue = rig.queue("t", 0);
        let mut sent = fill(&mut rig, queue, 5, 20);
        rig.kill();
        rig.start().unwrap();
        sent.extend(fill(&mut rig, queue, 5, 30));
        rig.run_for(500 * MS);
        rig.cut_power();
        rig.start().unwrap();
        assert_eq!(rig.contents(queue), sent);
    }
}

#[test]
fn a_failed_write_is_neither_acknowledged_nor_refused_and_the_shard_recovers() {
    for seed in 0..10 {
        let mut rig = Rig::started(seed, Flush::Sync);
        let queue = rig.queue("t", 0);
        let sent = fill(&mut rig, queue, 3, 20);
        rig.run_for(1000 * MS);
        rig.disk.volume.borrow_mut().failure_rate = 0.9;
        assert_eq!(rig.ask(append(queue, b"in doubt", "")), Outcome::Unknown);
        rig.disk.volume.borrow_mut().failure_rate = 0.0;
        let offset = rig.send(queue, b"after") as usize;
        let contents = rig.contents(queue);
        assert_eq!((&contents[..3], contents[offset].as_deref()), (&sent[..], Some(&b"after"[..])));
    }
}

#[test]
fn a_full_disk_refuses_sends_keeps_consumers_going_and_heals() {
    let mut rig = Rig::started(1, Flush::Sync);
    let (queue, group) = (rig.queue("t", 0), rig.group("g"));
    rig.disk.volume.borrow_mut().capacity = 300 << 10;
    let accepted = (0..)
        .take_while(|&number| matches!(rig.ask(append(queue, &body(number, 2000), "")), Outcome::Stored(_)))
        .count();
    assert_eq!(rig.ask(append(queue, b"refused", "")), Outcome::Refused(Refusal::DiskFull));
    assert_eq!(rig.ask(commit(group, queue, 5, true)), Outcome::Done);
    assert_eq!(rig.contents(queue).len(), accepted);
    rig.disk.volume.borrow_mut().capacity = usize::MAX;
    rig.run_for(1000 * MS);
    assert_eq!(rig.send(queue, b"healed"), accepted as u64);
}

#[test]
fn a_segment_is_sealed_early_when_its_entries_outgrow_their_memory() {
    let mut rig = Rig::new(1, Flush::Async);
    (rig.config.segment_bytes, rig.config.index_bytes) = (1 << 20, 10_000);
    rig.start().unwrap();
    let queue = rig.queue("t", 0);
    let sent = fill(&mut rig, queue, 500, 20);
    rig.run_for(1000 * MS);
    assert!(rig.disk.names(".index").len() >= 4);
    assert_eq!(rig.contents(queue), sent);
}
