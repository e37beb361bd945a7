//! Timers and transactions.

use super::*;

fn hold(rig: &mut Rig, queue: QueueKey, body: &[u8], sort: Sort, after_ms: i64) -> Handle {
    let due_ms = rig.wall_ms() + after_ms;
    match rig.ask(append_with(queue, body, "PGROUP\x01p\x02UNIQ_KEY\x01id", Some((sort, due_ms)))) {
        Outcome::Stored(stored) => stored.first,
        other => panic!("{other:?}"),
    }
}

fn decide(handle: Handle, commits: bool, group: &str) -> Request {
    let producer_group = group.as_bytes().into();
    Request::Settle {
        handle,
        verdict: if commits {
            Verdict::Commit { producer_group }
        } else {
            Verdict::Rollback { producer_group }
        },
    }
}

const NOT_HELD: Outcome = Outcome::Refused(Refusal::NotHeld);

#[test]
fn a_timer_of_forty_days_is_not_early_whatever_the_clock_does() {
    let mut rig = Rig::started(1, Flush::Sync);
    let (queue, days) = (rig.queue("t", 0), 40 * 86_400_000);
    let due_ms = rig.wall_ms() + days;
    hold(&mut rig, queue, b"x", Sort::Timer, days);
    rig.clock.jump_wall(-days);
    rig.run_for(5000 * MS);
    rig.clock.jump_wall(2 * days - 10_000);
    rig.run_for((due_ms - rig.wall_ms() - 30) as u32 * MS);
    assert_eq!(rig.contents(queue), []);
    rig.run_for(60 * MS);
    let records = rig.pull(queue, 0).unwrap().records.concat();
    let store_ms = hypergol_remoting::record::records(&records).next().unwrap().unwrap().store_ms;
    assert!((due_ms..due_ms + 25).contains(&store_ms));
}

#[test]
fn a_burst_keeps_its_order_and_lets_live_sends_through() {
    let mut rig = Rig::new(1, Flush::Sync);
    rig.config.segment_bytes = 4 << 20;
    rig.start().unwrap();
    let (queue, live, due_ms) = (rig.queue("t", 0), rig.queue("t", 1), rig.wall_ms() + 5000);
    (0..10_000).for_each(|number| {
        _ = rig.submit(append_with(queue, &body(number, 200), "", Some((Sort::Timer, due_ms))))
    });
    rig.run_for((due_ms - rig.wall_ms() + 1) as u32 * MS);
    rig.send(live, b"live");
    assert!(matches!(rig.ask(Request::MaxOffset(queue)), Outcome::Offset(Some(..2000))));
    rig.run_for(5000 * MS);
    assert!(rig.contents(queue).into_iter().eq((0..10_000).map(|number| Some(body(number, 200)))));
}

#[test]
fn the_first_decision_wins_and_only_the_right_group_has_a_say() {
    let mut rig = Rig::started(1, Flush::Sync);
    let queue = rig.queue("t", 0);
    let [kept, dropped] = [b"kept", b"gone"].map(|body| hold(&mut rig, queue, body, Sort::Half, 6000));
    assert_eq!(rig.ask(decide(dropped, true, "someone else")), NOT_HELD);
    let requests = [(kept, true), (kept, true), (kept, false), (dropped, false), (dropped, true)]
        .map(|(handle, commits)| rig.submit(decide(handle, commits, "p")));
    assert_eq!(requests.map(|request| rig.answer(request) == NOT_HELD), [false, true, true, false, true]);
    rig.cut_power();
    rig.start().unwrap();
    assert_eq!([kept, dropped].map(|handle| rig.ask(decide(handle, true, "p"))), [NOT_HELD, NOT_HELD]);
    assert_eq!(rig.contents(queue), [Some(b"kept".to_vec())]);
}

#[test]
fn only_checks_that_were_sent_count_and_an_exhausted_half_stays_open() {
    let mut rig = Rig::started(1, Flush::Sync);
    let queue = rig.queue("t", 0);
    let handle = hold(&mut rig, queue, b"x", Sort::Half, 6000);
    let seen = |rig: &Rig| {
        rig.checks.take().iter().map(|check| (check.checks, check.is_exhausted)).collect::<Vec<_>>()
    };
    rig.run_for(5900 * MS);
    assert_eq!(seen(&rig), []);
    rig.run_for(300_000 * MS);
    assert_eq!(seen(&rig), [(0, false); 10]);
    for count in 1..=3 {
        rig.submit(Request::CheckSent(handle));
        rig.run_for(30_000 * MS);
        assert_eq!(seen(&rig), [(count, count == 3)]);
    }
    rig.cut_power();
    rig.start().unwrap();
    rig.run_for(300_000 * MS);
    assert_eq!((seen(&rig), rig.contents(queue)), (vec![], vec![]));
    assert!(matches!(rig.ask(Request::Fetch { handle, or_held: true }), Outcome::Found(_)));
    assert!(matches!(rig.ask(decide(handle, true, "p")), Outcome::Stored(_)));
}

#[test]
fn a_recall_needs_the_key_and_comes_too_late_after_delivery() {
    let mut rig = Rig::started(1, Flush::Sync);
    let queue = rig.queue("t", 0);
    let [recalled, fired] = [b"a", b"b"].map(|body| hold(&mut rig, queue, body, Sort::Timer, 1000));
    let recall = |handle, key: &'static str| Request::Settle {
        handle,
        verdict: Verdict::Recall { topic: queue.topic, unique_key: key.into() },
    };
    assert_eq!(
        [rig.ask(recall(recalled, "guess")), rig.ask(decide(recalled, true, "p"))],
        [NOT_HELD, NOT_HELD]
    );
    assert_eq!(rig.ask(recall(recalled, "id")), Outcome::Done);
    rig.cut_power();
    rig.start().unwrap();
    rig.run_for(2000 * MS);
    assert_eq!((rig.ask(recall(fired, "id")), rig.contents(queue)), (NOT_HELD, vec![Some(b"b".to_vec())]));
}
