//! Locks, resets, and where a group starts.

use super::*;

fn lock(rig: &mut Rig, owner: &str, key: GroupQueue) -> bool {
    rig.ask(Request::Lock { owner: owner.into(), keys: vec![key] }) == Outcome::Locked(vec![key])
}

fn with_group() -> (Rig, GroupQueue) {
    let mut rig = Rig::started(1, Flush::Sync);
    let key = GroupQueue { queue: rig.queue("t", 0), group: rig.group("g") };
    (rig, key)
}

#[test]
fn a_lock_lasts_a_minute_from_its_renewal_and_only_its_owner_frees_it() {
    let (mut rig, key) = with_group();
    assert!(lock(&mut rig, "a", key));
    rig.run_for(50_000 * MS);
    assert!(lock(&mut rig, "a", key));
    rig.ask(Request::Unlock { owner: "b".into(), keys: vec![key] });
    rig.run_for(59_000 * MS);
    assert!(!lock(&mut rig, "b", key));
    rig.run_for(1000 * MS);
    assert!(lock(&mut rig, "b", key));
    rig.ask(Request::Unlock { owner: "b".into(), keys: vec![key] });
    rig.cut_power();
    rig.start().unwrap();
    assert!(lock(&mut rig, "a", key));
}

#[test]
fn a_lock_counts_as_renewed_by_a_restart_from_its_record_or_from_a_checkpoint() {
    for traffic in [0, 100] {
        let (mut rig, key) = with_group();
        assert!(lock(&mut rig, "a", key));
        fill(&mut rig, key.queue, traffic, 2000);
        rig.cut_power();
        rig.run_for(100_000 * MS);
        rig.start().unwrap();
        rig.run_for(59_000 * MS);
        assert!(!lock(&mut rig, "b", key));
    }
}

#[test]
fn a_reset_wakes_a_parked_pull_and_outlives_a_crash_and_late_commits() {
    let (mut rig, key) = with_group();
    fill(&mut rig, key.queue, 10, 20);
    let at_end =
        || Request::Pull(Pull { key, offset: 10, commit: Some(10), wait: 15_000 * MS, ..Pull::default() });
    let is_moved = |outcome| {
        matches!(outcome, Outcome::Pulled(Pulled { status: PullStatus::OffsetReset, next_offset: 3, .. }))
    };
    let parked = rig.submit(at_end());
    assert_eq!(rig.ask(Request::ResetOffset { key, to: ResetTo::Offset(3) }), Outcome::Offset(Some(3)));
    assert!(is_moved(rig.answer_within(Duration::ZERO, parked).unwrap()));
    rig.cut_power();
    rig.start().unwrap();
    rig.ask(commit(key.group, key.queue, 10, true));
    assert!(is_moved(rig.ask(at_end())));
    assert_eq!(rig.offset_of(key.group, key.queue), Some(3));
}

#[test]
fn a_queue_is_young_until_the_log_is_a_gibibyte_past_its_first_message() {
    let (mut rig, key) = with_group();
    let start =
        |rig: &mut Rig, fallback| rig.ask(Request::QueryOffset { queue: key.queue, group: None, fallback });
    assert_eq!(start(&mut rig, Fallback::StartIfYoung), Outcome::Offset(Some(0)));
    rig.send(key.queue, b"x");
    assert_eq!(start(&mut rig, Fallback::StartIfYoung), Outcome::Offset(Some(0)));
    rig.shard().state().caches.segments.back_mut().unwrap().tip.end.0 += 1 << 30;
    assert_eq!(start(&mut rig, Fallback::StartIfYoung), Outcome::Offset(None));
    assert_eq!(start(&mut rig, Fallback::Start), Outcome::Offset(Some(0)));
}

#[test]
fn nothing_of_a_deleted_topic_reaches_its_namesake() {
    let (mut rig, key) = with_group();
    fill(&mut rig, key.queue, 50, 2000);
    rig.ask(commit(key.group, key.queue, 50, true));
    let due_ms = rig.wall_ms() + 1000;
    rig.ask(append_with(key.queue, b"timer", "", Some((Sort::Timer, due_ms))));
    let parked = rig.submit(Request::Pull(Pull { key, offset: 50, wait: 15_000 * MS, ..Pull::default() }));
    rig.change_catalog(|draft| draft.delete_topic("t")).unwrap();
    assert_eq!(rig.ask(append(key.queue, b"late", "")), Outcome::Refused(Refusal::TopicGone));
    assert_eq!(rig.answer(parked), Outcome::Refused(Refusal::TopicGone));

    let queue = rig.queue("t", 0);
    rig.send(queue, b"new");
    for _ in 0..2 {
        rig.run_for(2000 * MS);
        assert_eq!(
            (rig.contents(queue), rig.offset_of(key.group, queue)),
            (vec![Some(b"new".to_vec())], None)
        );
        let stale =
            Pull { key: GroupQueue { queue, ..key }, offset: 50, commit: Some(50), ..Pull::default() };
        assert!(matches!(rig.ask(Request::Pull(stale)), Outcome::Pulled(Pulled { next_offset: 0, .. })));
        rig.cut_power();
        rig.start().unwrap();
    }
}

#[test]
fn deletions_reach_a_shard_however_many_it_has_missed() {
    for others in [0, 63, 64, 200] {
        let (mut rig, key) = with_group();
        rig.send(key.queue, b"old");
        let names: Vec<_> = (0..others).map(|number| format!("other{number}")).collect();
        names.iter().for_each(|name| _ = rig.queue(name, 0));
        let parked = rig.submit(Request::Pull(Pull { key, offset: 1, wait: 15_000 * MS, ..Pull::default() }));
        rig.change_catalog(|draft| draft.delete_topic("t")).unwrap();
        rig.change_catalog(|draft| names.iter().for_each(|name| draft.delete_topic(name))).unwrap();
        rig.shard().submit([]);
        assert_eq!(rig.answer_within(MS, parked), Some(Outcome::Refused(Refusal::TopicGone)), "{others}");
    }
}
