//! A random life of a shard: requests of every kind, among crashes and faults.
//!
//! `SEEDS=0..100000 cargo test --release -p hypergol-shards simulated` runs more than CI's few hundred.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use hypergol_remoting::batch;

use super::model::{Message, Model, Promise};
use super::{Rig, append_with, commit};
use crate::*;

const TOPICS: [&str; 2] = ["a", "b"];
const PROPERTIES: &str = "PGROUP\x01p\x02UNIQ_KEY\x01id";
const MAX_DELAY_MS: i64 = 3000;

/// What a request's answer is about.
enum Asked {
    Send(std::ops::Range<usize>),
    Settle { message: usize, decision: usize },
    Commit { key: GroupQueue, index: usize, confirm: bool },
    Pull { queue: QueueKey, offset: u64 },
}

struct Life {
    rig: Rig,
    rng: fastrand::Rng,
    model: Model,
    asked: BTreeMap<u32, Asked>,
    group: GroupId,
    /// How far the one consumer has read each queue.
    read_to: BTreeMap<QueueKey, u64>,
}

impl Life {
    fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::new(seed, if rng.u8(..3) == 0 { Flush::Async } else { Flush::Sync });
        let config = &mut rig.config;
        config.segment_bytes = 32 << rng.u32(10..12);
        config.tail_cache_bytes = rng.usize(..64 << 10);
        config.index_bytes = 1 << rng.u32(12..20);
        config.retention.age = Duration::from_millis(500 << rng.u32(..8));
        config.retention.max_bytes = rng.bool().then(|| config.segment_bytes * rng.u64(6..10));
        rig.disk.volume.borrow_mut().alignment = if rng.u8(..8) == 0 { 4096 } else { 512 };
        rig.start().unwrap();
        TOPICS.into_iter().for_each(|topic| _ = rig.queue(topic, 0));
        let group = rig.group("g");
        Self { rig, rng, model: Model::default(), asked: BTreeMap::new(), group, read_to: BTreeMap::new() }
    }

    fn queues(&self) -> Vec<QueueKey> {
        let catalog = self.rig.catalog.load();
        let topics = TOPICS.into_iter().filter_map(|name| catalog.topic(name));
        topics.flat_map(|topic| (0..2).map(|queue| QueueKey { topic: topic.id, queue })).collect()
    }

    fn ask(&mut self, request: Request, asked: Asked) {
        self.asked.insert(self.rig.submit(request), asked);
    }

    fn new_message(&mut self, queue: QueueKey, hold: Option<(Sort, i64)>) -> Vec<u8> {
        let mut body = format!("{}:", self.model.messages.len()).into_bytes();
        body.resize(body.len() + (self.rng.usize(..3000) >> self.rng.u32(..6)), self.rng.alphabetic() as u8);
        let (sent_ms, send) = (self.rig.wall_ms(), Promise::Unknown);
        self.model.messages.push(Message {
            queue,
            body: body.clone(),
            hold,
            sent_ms,
            send,
            handle: None,
            decisions: Vec::new(),
        });
        body
    }

    fn settle(&mut self, number: usize, delivers: bool) {
        let message = &mut self.model.messages[number];
        // In `async` mode, the handle of a send that was lost may be another message's by now.
        let (Some((sort, _)), Some(handle), true) = (message.hold, message.handle, message.send.is_made())
        else {
            return;
        };
        let producer_group = b"p"[..].into();
        let verdict = match (sort, delivers) {
            (Sort::Half, true) => Verdict::Commit { producer_group },
            (Sort::Half, false) => Verdict::Rollback { producer_group },
            (Sort::Timer, true) => return,
            (Sort::Timer, false) => Verdict::Recall { topic: message.queue.topic, unique_key: "id".into() },
        };
        message.decisions.push((delivers, Promise::Unknown));
        let decision = message.decisions.len() - 1;
        self.ask(Request::Settle { handle, verdict }, Asked::Settle { message: number, decision });
    }

    fn pull(&mut self, queue: QueueKey, offset: u64, wait: Duration) {
        let pull = Pull {
            key: GroupQueue { group: self.group, queue },
            offset: offset as i64,
            max_messages: 1024,
            wait,
            ..Pull::default()
        };
        self.ask(Request::Pull(pull), Asked::Pull { queue, offset });
    }

    fn request(&mut self) {
        let Some(queue) = self.rng.choice(self.queues()) else { return };
        let (first, read_to) = (self.model.messages.len(), self.read_to.get(&queue).copied().unwrap_or(0));
        match self.rng.u8(..20) {
            kind @ 0..10 => {
                let due_ms = self.rig.wall_ms() + self.rng.i64(0..MAX_DELAY_MS);
                let hold = [Sort::Timer, Sort::Timer, Sort::Half, Sort::Half]
                    .get(usize::from(kind))
                    .map(|&sort| (sort, due_ms));
                let body = self.new_message(queue, hold);
                self.ask(append_with(queue, &body, PROPERTIES, hold), Asked::Send(first..first + 1));
            }
            10 => {
                let mut encoded = Vec::new();
                for _ in 0..self.rng.usize(1..4) {
                    batch::Entry { flag: 0, body: &self.new_message(queue, None), properties: b"" }
                        .encode(&mut encoded);
                }
                let append = Append {
                    queue,
                    origin: Default::default(),
                    content: Content::Batch(encoded.into()),
                    hold: None,
                };
                self.ask(Request::Append(append), Asked::Send(first..self.model.messages.len()));
            }
            11..15 if first > 0 => {
                let (number, delivers) =
                    (first - 1 - (self.rng.usize(..first) >> self.rng.u32(..4)), self.rng.u8(..3) > 0);
                self.settle(number, delivers);
            }
            15..17 => {
                let (key, confirm) = (GroupQueue { group: self.group, queue }, self.rng.bool());
                let commits = self.model.commits.entry(key).or_default();
                commits.push((read_to, Promise::Unknown));
                let index = commits.len() - 1;
                self.ask(commit(self.group, queue, read_to, confirm), Asked::Commit { key, index, confirm });
            }
            _ => {
                let wait = Duration::from_millis(self.rng.u64(..500));
                self.pull(queue, read_to, wait);
            }
        }
    }

    fn take_answers(&mut self) {
        let mut answers: Vec<_> = self.rig.answers.take().into_iter().collect();
        answers.sort_by_key(|(_, (at, _))| *at);
        for (request, (at, outcome)) in answers {
            let promise = Promise::of(&outcome, at);
            match (self.asked.remove(&request).expect("it was asked"), outcome) {
                (Asked::Send(numbers), outcome) => {
                    for (number, index) in numbers.zip(0..) {
                        let message = &mut self.model.messages[number];
                        message.send = promise;
                        match &outcome {
                            Outcome::Stored(stored) if message.hold.is_some() => {
                                message.handle = Some(stored.first)
                            }
                            Outcome::Stored(stored) => {
                                self.model.place(number, stored.queue_offset + index, at)
                            }
                            _ => {}
                        }
                    }
                }
                (Asked::Settle { message, decision }, _) => {
                    self.model.messages[message].decisions[decision].1 = promise
                }
                (Asked::Commit { key, index, confirm }, _) if confirm || !promise.is_made() => {
                    self.model.commits.get_mut(&key).unwrap()[index].1 = promise;
                }
                (Asked::Pull { queue, offset }, Outcome::Pulled(pulled)) => {
                    self.model.observe(queue, offset, &pulled, at);
                    self.read_to.insert(queue, pulled.next_offset);
                }
                (Asked::Pull { .. }, Outcome::Refused(Refusal::Damaged(offset))) => {
                    panic!("offset {offset} is damaged")
                }
                _ => {}
            }
        }
    }

    fn run_for(&mut self, duration: Duration) {
        self.rig.run_for(duration);
        self.take_answers();
        // A failure of recovery itself ends the process.
        if self.rig.has_ended() {
            self.crash(false);
        }
    }

    fn set_failure_rate(&mut self, rate: f64) {
        for disk in [&self.rig.disk, &self.rig.catalog_disk] {
            disk.volume.borrow_mut().failure_rate = rate;
        }
    }

    fn crash(&mut self, mut cuts_power: bool) {
        self.take_answers();
        self.asked.clear();
        loop {
            self.rig.kill();
            if cuts_power {
                self.rig.cut_power();
                if self.rig.config.flush == Flush::Async {
                    self.model.weaken(self.rig.now());
                }
            }
            // Often it crashes again while it recovers.
            let limit =
                Duration::from_micros(if self.rng.bool() { self.rng.u64(..20_000) } else { 60_000_000 });
            match self.rig.start_within(limit) {
                Some(Ok(())) => break,
                Some(Err(StoreError::Io(_))) => self.set_failure_rate(0.0),
                Some(Err(error)) => panic!("{error}"),
                None => {}
            }
            cuts_power = self.rng.bool();
        }
        self.set_failure_rate(0.0);
        self.check_state();
    }

    fn check_state(&mut self) {
        for queue in self.queues() {
            let (key, bounds, retention) =
                (GroupQueue { group: self.group, queue }, self.rig.bounds(queue), self.rig.config.retention);
            let consumed =
                self.model.commits.get(&key).into_iter().flatten().map(|&(offset, _)| offset).max();
            let expired_ms = self.rig.wall_ms() - retention.age.as_millis() as i64;
            self.model.check_bounds(queue, &bounds, |message, offset| {
                message.sent_ms <= expired_ms || Some(offset) < consumed
            });
            let stored = self.rig.offset_of(self.group, queue);
            self.model.check_offset(key, stored);
            self.read_to.insert(queue, stored.unwrap_or(0));
        }
    }

    fn upset(&mut self) {
        match self.rng.u8(..12) {
            0..4 => self.crash(true),
            4 => self.crash(false),
            5 => {
                // Whatever it could not write stays unknown.
                let _ = self.rig.stop();
                self.crash(true);
            }
            // After a failed sync, `async` mode promises nothing of the 500 ms before it, however long ago.
            6 if self.rig.config.flush == Flush::Sync => self.set_failure_rate(0.03),
            7 => {
                let volume = &mut *self.rig.disk.volume.borrow_mut();
                volume.capacity = if volume.capacity == usize::MAX {
                    volume.used_bytes() + self.rng.usize(..100_000)
                } else {
                    usize::MAX
                };
            }
            8 => {
                let topic = TOPICS[self.rng.usize(..2)];
                let exists = self.rig.catalog.load().topic(topic).is_some();
                let settings = crate::catalog::TopicSettings { read_queues: 2, ..Default::default() };
                if self
                    .rig
                    .change_catalog(|draft| {
                        if exists { draft.delete_topic(topic) } else { draft.put_topic(topic, settings) }
                    })
                    .is_err()
                {
                    self.crash(false);
                }
            }
            _ => {
                let pause = Duration::from_millis(self.rng.u64(..1500));
                self.run_for(pause);
            }
        }
    }

    fn read_everything(&mut self, from_start: bool) {
        for queue in self.queues() {
            if from_start {
                self.read_to.insert(queue, 0);
            }
            while self.read_to.get(&queue).copied().unwrap_or(0) < self.rig.bounds(queue).end {
                self.pull(queue, self.read_to.get(&queue).copied().unwrap_or(0), Duration::ZERO);
                self.run_for(Duration::from_millis(30));
            }
        }
    }

    fn live(mut self) {
        for _ in 0..self.rng.usize(..400) {
            if self.rng.u8(..25) == 0 {
                self.upset()
            } else {
                self.request()
            }
            let pause = Duration::from_micros(self.rng.u64(..20_000) >> self.rng.u32(..12));
            self.run_for(pause);
        }

        // The faults end, and nothing expires any more. Then everything that is owed must come.
        self.rig.disk.volume.borrow_mut().capacity = usize::MAX;
        let retention = self.rig.config.retention;
        self.crash(true);
        self.rig.config.retention = Retention { age: Duration::from_hours(72), max_bytes: None, ..retention };
        self.rig.kill();
        self.rig.start().unwrap();
        (0..self.model.messages.len()).for_each(|number| self.settle(number, true));
        self.run_for(Duration::from_millis(MAX_DELAY_MS as u64 + 1000));
        self.read_everything(true);
        for queue in self.queues() {
            self.model.check_deliveries(queue, &self.rig.bounds(queue));
        }
        self.flip_a_bit();
    }

    /// Whatever it hits, no pull may return a wrong message.
    fn flip_a_bit(&mut self) {
        self.rig.stop().unwrap();
        let name = self.rng.choice(
            self.rig.disk.names(".log").into_iter().chain(self.rig.disk.names(".index")).collect::<Vec<_>>(),
        );
        if let Some(name) = name {
            self.rig.disk.tamper(&name, |bytes| {
                let at = self.rng.usize(..bytes.len());
                bytes[at] ^= 1;
            });
        }
        self.rig.start().unwrap();
        for queue in self.queues() {
            let mut bounds = self.rig.bounds(queue);
            while !bounds.is_empty() {
                match self.rig.pull(queue, bounds.start) {
                    Ok(pulled) => {
                        self.model.observe(queue, bounds.start, &pulled, self.rig.now());
                        bounds.start = pulled.next_offset;
                    }
                    Err(refusal) => bounds.start += u64::from(refusal != Refusal::Unreadable),
                }
            }
        }
    }
}

#[test]
fn simulated_lives_keep_every_promise() {
    let seeds = std::env::var("SEEDS").unwrap_or_else(|_| "0..400".into());
    let (first, end) = seeds.split_once("..").expect("SEEDS is a range, such as 7..8");
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        let outcome = catch_unwind(AssertUnwindSafe(|| Life::new(seed).live()));
        assert!(outcome.is_ok(), "replay it with SEEDS={seed}..{}", seed + 1);
    }
}
