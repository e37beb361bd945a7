use super::*;

const SEGMENT: u64 = 64 << 10;

fn with(retention: impl FnOnce(&mut Retention)) -> (Rig, QueueKey, GroupId) {
    let mut rig = Rig::new(1, Flush::Sync);
    retention(&mut rig.config.retention);
    rig.start().unwrap();
    let (queue, group) = (rig.queue("t", 0), rig.group("g"));
    (rig, queue, group)
}

/// Sends until it is refused, at most 1,000 times.
fn fill_up(rig: &mut Rig, queue: QueueKey) -> Option<Refusal> {
    (0..1000).find_map(|number| {
        rig.run_for(10 * MS);
        if let Outcome::Refused(refusal) = rig.ask(append(queue, &body(number, 2000), "")) {
            Some(refusal)
        } else {
            None
        }
    })
}

#[test]
fn a_quiet_log_expires_while_its_offsets_timers_and_transactions_live_on() {
    let (mut rig, queue, group) = with(|retention| retention.age = 60_000 * MS);
    let due_ms = rig.wall_ms() + 300_000;
    rig.ask(append_with(queue, b"timer", "", Some((Sort::Timer, due_ms))));
    let Outcome::Stored(half) =
        rig.ask(append_with(queue, b"half", "PGROUP\x01p", Some((Sort::Half, due_ms))))
    else {
        panic!()
    };
    fill(&mut rig, queue, 100, 2000);
    rig.ask(commit(group, queue, 40, true));
    let first_segment = rig.disk.names(".log").remove(0);
    rig.run_for(59_000 * MS);
    assert_eq!(rig.bounds(queue), 0..100);
    for _ in 0..2 {
        rig.run_for(100_000 * MS);
        rig.cut_power();
        rig.start().unwrap();
        assert_eq!((rig.bounds(queue), rig.offset_of(group, queue)), (100..100, Some(40)));
    }
    assert!(!rig.disk.names(".log").contains(&first_segment));
    let verdict = Verdict::Commit { producer_group: b"p"[..].into() };
    assert!(matches!(rig.ask(Request::Settle { handle: half.first, verdict }), Outcome::Stored(_)));
    rig.run_for(50_000 * MS);
    assert_eq!(bodies(&rig.pull(queue, 100).unwrap()), [&b"half"[..], b"timer"]);
}

#[test]
fn a_budget_or_a_full_disk_spares_unconsumed_messages_and_heals_once_they_are_consumed() {
    for (max_bytes, capacity, refusal) in [
        (Some(8 * SEGMENT), usize::MAX, Refusal::OverBudget),
        (None, 8 * SEGMENT as usize, Refusal::DiskFull),
    ] {
        let (mut rig, queue, group) = with(|retention| retention.max_bytes = max_bytes);
        rig.disk.volume.borrow_mut().capacity = capacity;
        for round in 0..4 {
            let oldest = rig.bounds(queue).end;
            assert_eq!(fill_up(&mut rig, queue), Some(refusal.clone()));
            if round % 2 == 1 {
                rig.kill();
                rig.start().unwrap();
            }
            rig.run_for(5000 * MS);
            let bounds = rig.bounds(queue);
            assert!(bounds.start <= oldest && bounds.end > oldest, "{bounds:?} after {oldest}");
            assert!(rig.disk.volume.borrow().used_bytes() as u64 <= 8 * SEGMENT + SEGMENT / 2);
            assert_eq!(rig.ask(commit(group, queue, bounds.end, true)), Outcome::Done);
            rig.run_for(3000 * MS);
        }
    }
}

#[test]
fn a_full_disk_heals_when_the_topic_that_fills_it_is_deleted() {
    let (mut rig, queue, _) = with(|_| {});
    let other = rig.queue("other", 0);
    rig.disk.volume.borrow_mut().capacity = 8 * SEGMENT as usize;
    assert_eq!(fill_up(&mut rig, queue), Some(Refusal::DiskFull));
    rig.change_catalog(|draft| draft.delete_topic("t")).unwrap();
    rig.shard().submit([]);
    rig.run_for(3000 * MS);
    assert_eq!(rig.send(other, b"healed"), 0);
}

#[test]
fn on_request_unconsumed_messages_make_room_in_recycled_segments() {
    let (mut rig, queue, _) =
        with(|retention| (retention.max_bytes, retention.drops_unconsumed) = (Some(8 * SEGMENT), true));
    assert_eq!(fill_up(&mut rig, queue), None);
    // Recycled segments are full of old batches, which recovery must not take for new ones.
    rig.cut_power();
    rig.start().unwrap();
    let bounds = rig.bounds(queue);
    assert!(bounds.start > 800 && bounds.end == 1000, "{bounds:?}");
    assert_eq!(rig.pull(queue, 0).unwrap().status, PullStatus::OffsetTooSmall);
    assert_eq!(bodies(&rig.pull(queue, bounds.start).unwrap())[0], body(bounds.start as usize, 2000));
}

#[test]
fn a_deleted_group_holds_nothing_back_and_a_checkpoint_forgets_it() {
    let (mut rig, queue, group) = with(|retention| retention.max_bytes = Some(8 * SEGMENT));
    let laggard = rig.group("laggard");
    rig.ask(commit(laggard, queue, 0, true));
    assert_eq!(fill_up(&mut rig, queue), Some(Refusal::OverBudget));
    let end = rig.bounds(queue).end;
    rig.change_catalog(|draft| draft.delete_group("laggard")).unwrap();
    rig.ask(commit(group, queue, end, true));
    rig.run_for(3000 * MS);
    assert_eq!(rig.send(queue, b"room again"), end);
    fill_up(&mut rig, queue);
    assert_eq!(rig.offset_of(laggard, queue), None);
}
