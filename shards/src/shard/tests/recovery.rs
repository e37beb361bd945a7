//! One test for each thing that recovery can find.

use super::*;

/// Flips a bit `before` bytes ahead of message `number`'s body.
fn flip(rig: &Rig, number: usize, before: impl Fn(usize) -> usize) {
    let needle = body(number, 0);
    let flipped = rig.disk.names(".log").iter().any(|name| {
        rig.disk.tamper(name, |bytes| {
            let found = bytes.windows(needle.len()).position(|window| window == needle);
            found.map(|at| bytes[at - before(at)] ^= 1).is_some()
        })
    });
    assert!(flipped);
}

fn five_messages() -> (Rig, QueueKey, Vec<Option<Vec<u8>>>) {
    let mut rig = Rig::started(1, Flush::Sync);
    let queue = rig.queue("t", 0);
    let sent = fill(&mut rig, queue, 5, 20);
    (rig, queue, sent)
}

#[test]
fn a_clean_stop_leaves_next_to_nothing_to_read() {
    let mut rig = Rig::new(1, Flush::Sync);
    rig.config.segment_bytes = 1 << 20;
    rig.start().unwrap();
    let (queue, group) = (rig.queue("t", 0), rig.group("g"));
    let sent = fill(&mut rig, queue, 200, 10_000);
    rig.ask(commit(group, queue, 7, false));
    rig.stop().unwrap();
    rig.start().unwrap();
    assert!(rig.disk.volume.borrow().bytes_read < 100 << 10);
    assert_eq!((rig.offset_of(group, queue), rig.contents(queue)), (Some(7), sent));
}

#[test]
fn a_tail_that_nothing_vouches_for_is_cut_and_saved_aside() {
    let (mut rig, queue, sent) = five_messages();
    rig.kill();
    flip(&rig, 4, |_| 0);
    rig.start().unwrap();
    assert_eq!(rig.contents(queue), sent[..4]);
    assert!(rig.disk.tamper(&rig.disk.names(".torn")[0], |bytes| {
        bytes.windows(10).any(|window| window == b"message 4>")
    }));
    assert_eq!(rig.send(queue, b"next"), 4);
}

#[test]
fn once_the_log_has_been_idle_the_same_flip_is_damage_and_keeps_its_offset() {
    let (mut rig, queue, mut sent) = five_messages();
    rig.run_for(150 * MS);
    rig.kill();
    flip(&rig, 4, |_| 0);
    rig.start().unwrap();
    sent[4] = None;
    assert_eq!(rig.contents(queue), sent);
    assert_eq!(rig.send(queue, b"next"), 5);
}

#[test]
fn damage_to_a_record_a_directory_or_a_header_costs_no_later_batch() {
    // Each message has a batch, and so a sector, to itself.
    let places: [fn(usize) -> usize; 3] = [|_| 0, |at| at % 512 - 70, |at| at % 512 - 10];
    for (place, clean_stop) in places.into_iter().flat_map(|place| [(place, false), (place, true)]) {
        let (mut rig, queue, mut sent) = five_messages();
        if clean_stop {
            rig.stop().unwrap()
        } else {
            rig.kill()
        }
        flip(&rig, 2, place);
        rig.start().unwrap();
        // With an index, a read needs neither the header nor the directory.
        if !clean_stop || place(500) == 0 {
            sent[2] = None;
        }
        assert_eq!(rig.contents(queue), sent);
    }
}

#[test]
fn one_good_copy_of_a_segment_header_is_enough() {
    let (mut rig, queue, sent) = five_messages();
    rig.kill();
    let name = &rig.disk.names(".log")[0];
    rig.disk.tamper(name, |bytes| bytes[20] ^= 1);
    rig.start().unwrap();
    assert_eq!(rig.contents(queue), sent);
    rig.kill();
    rig.disk.tamper(name, |bytes| bytes[4096 + 20] ^= 1);
    assert!(matches!(rig.start(), Err(StoreError::Damaged { file, .. }) if file == *name));
}

#[test]
fn missing_cut_and_damaged_index_files_are_rebuilt() {
    let mut rig = Rig::new(1, Flush::Async);
    rig.config.segment_bytes = 256 << 10;
    rig.start().unwrap();
    let queue = rig.queue("t", 0);
    let sent = fill(&mut rig, queue, 2000, 20);
    rig.stop().unwrap();
    let names = rig.disk.names(".index");
    rig.disk.delete(&names[0]);
    rig.disk.tamper(&names[1], |bytes| bytes.truncate(4096));
    rig.disk.tamper(&names[2], |bytes| bytes[30] ^= 1);
    rig.start().unwrap();
    assert_eq!(rig.contents(queue), sent);

    // Start-up reads only the first pages, so this one is found by a pull.
    rig.stop().unwrap();
    rig.disk.tamper(&names[0], |bytes| bytes[5000] ^= 1);
    rig.start().unwrap();
    assert_eq!(rig.pull(queue, 0), Err(Refusal::Unreadable));
    assert_eq!(rig.contents(queue), sent);
}

#[test]
fn an_offset_past_its_queues_end_moves_back_for_good() {
    let (mut rig, queue, _) = five_messages();
    let group = rig.group("g");
    rig.ask(commit(group, queue, 5, true));
    rig.run_for(150 * MS);
    rig.kill();
    flip(&rig, 4, |at| at % 512 - 10);
    for _ in 0..2 {
        rig.start().unwrap();
        assert_eq!(rig.offset_of(group, queue), Some(4));
        fill(&mut rig, queue, 5, 20);
        rig.cut_power();
    }
}

#[test]
fn a_checkpoint_of_many_slices_carries_offsets_past_their_own_records() {
    let mut rig = Rig::new(1, Flush::Sync);
    rig.config.segment_bytes = 1 << 20;
    rig.start().unwrap();
    let queue = rig.queue("t", 0);
    rig.change_catalog(|draft| (0..10_000).for_each(|number| draft.ensure_group(&format!("g{number}"))))
        .unwrap();
    let groups: Vec<_> =
        (0..10_000).map(|number| rig.catalog.load().group(&format!("g{number}")).unwrap().id).collect();
    fill(&mut rig, queue, 3, 20);
    for &group in &groups {
        rig.submit(commit(group, queue, u64::from(group.0 % 3), false));
    }
    fill(&mut rig, queue, 100, 50_000);
    rig.run_for(1000 * MS);
    rig.cut_power();
    rig.disk.tamper(&rig.disk.names(".log")[0], |bytes| bytes[8192..].fill(0));
    rig.start().unwrap();
    assert!(groups.iter().all(|&group| rig.offset_of(group, queue) == Some(u64::from(group.0 % 3))));
}

#[test]
fn a_folder_opens_on_a_device_with_larger_sectors() {
    let (mut rig, queue, mut sent) = five_messages();
    rig.kill();
    rig.disk.volume.borrow_mut().alignment = 4096;
    rig.start().unwrap();
    sent.extend(fill(&mut rig, queue, 3, 20));
    rig.kill();
    rig.start().unwrap();
    assert_eq!(rig.contents(queue), sent);
}

#[test]
fn a_lost_catalog_stops_the_start_instead_of_hiding_the_messages() {
    let (mut rig, ..) = five_messages();
    rig.kill();
    rig.catalog_disk.names("").iter().for_each(|name| rig.catalog_disk.delete(name));
    for _ in 0..2 {
        assert!(rig.start().unwrap_err().to_string().contains("the catalog folder lacks"));
    }
}

#[test]
fn a_failed_change_of_the_catalog_never_shares_its_id_with_a_later_one() {
    for seed in 0..20 {
        let mut rig = Rig::started(seed, Flush::Sync);
        rig.catalog_disk.volume.borrow_mut().failure_rate = 0.4;
        let accepted = rig.change_catalog(|draft| draft.ensure_group("first")).is_ok();
        rig.catalog_disk.volume.borrow_mut().failure_rate = 0.0;
        let second = rig.group("second");
        rig.cut_power();
        rig.start().unwrap();
        let catalog = rig.catalog.load();
        assert_eq!(catalog.group("first").is_some(), accepted);
        assert_eq!(&*catalog.group_by_id(second).unwrap().name, "second");
    }
}

#[test]
fn power_cuts_at_random_times_keep_every_acknowledged_message_at_its_offset() {
    for seed in 0..100 {
        let (mut rig, mut rng) = (Rig::started(seed, Flush::Sync), fastrand::Rng::with_seed(seed));
        let queues = [rig.queue("a", 0), rig.queue("b", 1)];
        let mut sent = std::collections::BTreeMap::new();
        for _ in 0..4 {
            for _ in 0..rng.usize(..150) {
                let (queue, body) = (rng.usize(..2), body(sent.len(), rng.usize(..3000)));
                sent.insert(rig.submit(append(queues[queue], &body, "")), (queue, body));
                rig.run_for(Duration::from_micros(rng.u64(..400)));
            }
            rig.cut_power();
            rig.start_within(Duration::from_micros(rng.u64(..8000))).transpose().unwrap();
            rig.cut_power();
            rig.start().unwrap();
        }
        let contents = queues.map(|queue| rig.contents(queue));
        assert!(contents.iter().flatten().all(Option::is_some), "seed {seed}");
        for (request, (_, outcome)) in rig.answers.take() {
            let (Outcome::Stored(stored), (queue, body)) = (outcome, &sent[&request]) else {
                panic!("seed {seed}")
            };
            assert_eq!(
                contents[*queue].get(stored.queue_offset as usize),
                Some(&Some(body.clone())),
                "seed {seed}"
            );
        }
    }
}
