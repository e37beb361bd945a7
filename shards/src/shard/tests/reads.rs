use super::*;
use crate::filter::Filter;

fn long_poll(queue: QueueKey, offset: i64, tags: &str) -> Pull {
    Pull {
        key: GroupQueue { queue, ..GroupQueue::default() },
        offset,
        max_messages: 32,
        filter: Filter::tags(tags),
        wait: 15_000 * MS,
        commit: None,
    }
}

fn pulled(outcome: Outcome) -> Pulled {
    let Outcome::Pulled(pulled) = outcome else { panic!("{outcome:?}") };
    pulled
}

#[test]
fn a_parked_pull_wakes_with_the_commit_and_does_not_repeat_its_offset() {
    let mut rig = Rig::started(1, Flush::Sync);
    let (queue, group) = (rig.queue("t", 0), rig.group("g"));
    let pull = rig.submit(Request::Pull(Pull {
        key: GroupQueue { group, queue },
        commit: Some(0),
        ..long_poll(queue, 0, "a")
    }));
    assert_eq!(rig.answer_within(1000 * MS, pull), None);
    rig.ask(append(queue, b"unwanted", "b"));
    rig.ask(commit(group, queue, 1, true));
    rig.ask(append(queue, b"hello", "a"));
    assert_eq!(bodies(&pulled(rig.answer_within(Duration::ZERO, pull).unwrap())), [b"hello"]);
    assert_eq!(rig.offset_of(group, queue), Some(1));
}

#[test]
fn a_filtered_pull_stays_parked_and_then_moves_past_what_it_turned_down() {
    let mut rig = Rig::started(1, Flush::Sync);
    let (queue, start) = (rig.queue("t", 0), rig.now());
    let [for_a, for_b, beyond] = [(0, "a"), (0, "b"), (7, "*")]
        .map(|(at, tags)| rig.submit(Request::Pull(long_poll(queue, at, tags))));
    assert_eq!(pulled(rig.answer(beyond)).status, PullStatus::OffsetTooLarge);
    rig.ask(append(queue, b"first", "c"));
    rig.ask(append(queue, b"second", "a"));
    assert_eq!(bodies(&pulled(rig.answer(for_a))), [b"second"]);
    let expired = pulled(rig.answer(for_b));
    assert_eq!((expired.status, expired.next_offset), (PullStatus::NoMatch, 2));
    assert!((15_000 * MS..15_200 * MS).contains(&(rig.now() - start)));
}

#[test]
fn parked_pulls_are_dropped_with_their_client_and_answered_by_a_drain() {
    let mut rig = Rig::started(1, Flush::Sync);
    let queue = rig.queue("t", 0);
    let forgotten = rig.submit(Request::Pull(long_poll(queue, 0, "*")));
    rig.submit(Request::Forget);
    assert_eq!(rig.answer_within(20_000 * MS, forgotten), None);
    let pull = rig.submit(Request::Pull(long_poll(queue, 0, "*")));
    rig.shard().drain();
    assert_eq!(pulled(rig.answer_within(Duration::ZERO, pull).unwrap()).status, PullStatus::NothingNew);
}

#[test]
fn neighbours_in_a_batch_go_out_as_one_slice() {
    let mut rig = Rig::started(1, Flush::Sync);
    let queues = [rig.queue("t", 0), rig.queue("t", 1)];
    let last = (0..20).map(|number| rig.submit(append(queues[number % 2], &body(number, 20), ""))).last();
    rig.answer(last.unwrap());
    let pulled = rig.pull(queues[1], 0).unwrap();
    assert_eq!((bodies(&pulled).len(), pulled.records.len()), (10, 1));
}

#[test]
fn interleaved_cold_queues_read_each_block_once_and_records_may_straddle_blocks() {
    let mut rig = Rig::new(1, Flush::Async);
    rig.config.segment_bytes = 2 << 20;
    rig.start().unwrap();
    let queues = [0, 1, 2, 3].map(|queue| rig.queue("t", queue));
    let message = |number: usize| body(number, if number.is_multiple_of(97) { 600_000 } else { 3000 });
    (0..600).for_each(|number| _ = rig.send(queues[number % 4], &message(number)));
    rig.stop().unwrap();
    rig.start().unwrap();
    rig.disk.volume.borrow_mut().bytes_read = 0;
    for (first, queue) in queues.into_iter().enumerate() {
        assert!(rig.contents(queue).into_iter().eq((first..600).step_by(4).map(message).map(Some)));
    }
    let volume = rig.disk.volume.borrow();
    // A large record is read on its own, and once more as part of its neighbours' blocks.
    assert!(volume.bytes_read <= volume.used_bytes() - rig.config.segment_bytes as usize + 7 * 600_000);
}

#[test]
fn search_by_time_spans_sealed_segments_and_survives_a_clock_that_steps_back() {
    let mut rig = Rig::started(1, Flush::Sync);
    let (queue, mut times) = (rig.queue("t", 0), Vec::new());
    assert_eq!(rig.ask(Request::EarliestTime(queue)), Outcome::Time(None));
    for number in 0..60 {
        rig.clock.jump_wall(if number % 10 == 9 { -40 } else { 10 });
        let offset = rig.send(queue, &body(number, 5000));
        let records = rig.pull(queue, offset).unwrap().records.concat();
        times.push(hypergol_remoting::record::records(&records).next().unwrap().unwrap().store_ms);
    }
    assert!(times.is_sorted() && times.windows(2).any(|pair| pair[0] == pair[1]));
    assert_eq!(rig.ask(Request::EarliestTime(queue)), Outcome::Time(Some(times[0])));
    for time_ms in times[0] - 2..rig.wall_ms() + 50 {
        let mut search = |boundary| rig.ask(Request::SearchTime { queue, time_ms, boundary });
        let lower = times.iter().position(|&time| time >= time_ms).unwrap_or(times.len());
        assert_eq!(search(Boundary::Lower), Outcome::Offset(Some(lower as u64)));
        let upper = times.iter().rposition(|&time| time <= time_ms).unwrap_or(0);
        assert_eq!(search(Boundary::Upper), Outcome::Offset(Some(upper as u64)));
    }
}

#[test]
fn cold_pulls_that_together_need_more_than_the_cache_all_finish() {
    let mut rig = Rig::new(1, Flush::Async);
    rig.config.segment_bytes = 64 << 20;
    rig.start().unwrap();
    let queue = rig.queue("t", 0);
    fill(&mut rig, queue, 12, 4 << 20);
    for offset in [3, 7] {
        rig.pull(queue, offset).unwrap();
    }
    let pulls: Vec<_> =
        (0..12).map(|offset| rig.submit(Request::Pull(long_poll(queue, offset, "*")))).collect();
    for (offset, pull) in pulls.into_iter().enumerate() {
        assert!(bodies(&pulled(rig.answer_within(1000 * MS, pull).unwrap())) == [body(offset, 4 << 20)]);
    }
}
