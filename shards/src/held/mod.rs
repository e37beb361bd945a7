//! Messages that are stored but not in their queue yet: timers, and the halves of transactions.
//!
//! Each lives on the shard of its destination. So delivering it is one local record, which both publishes
//! it and ends it: exactly once across crashes, with no transaction between cores.

mod table;

use std::collections::BTreeSet;

use self::table::Table;
use crate::IdMap;
use crate::ids::{LogPosition, QueueKey, TopicId};
use crate::log::batch::Extent;

/// The due time of what waits for an operator: a transaction past its check limit, or a damaged record.
pub const NEVER: i64 = i64::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Sort {
    /// Delivered when it falls due. Delay levels and retries are timers too.
    Timer,
    /// Delivered if its producer commits. When it falls due, a producer is asked.
    Half,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Held {
    /// Where it was first stored. That stays its name when retention moves it.
    pub id: LogPosition,
    pub extent: Extent,
    pub due_ms: i64,
    // Not a `QueueKey`, whose padding would make this a fifth larger.
    topic: TopicId,
    queue: u16,
    pub sort: Sort,
    /// How often a producer has really been asked.
    pub checks: u8,
}

const _: () = assert!(size_of::<Held>() == 40);

impl Held {
    pub fn new(sort: Sort, queue: QueueKey, due_ms: i64, extent: Extent) -> Self {
        Self { id: extent.position, extent, due_ms, topic: queue.topic, queue: queue.queue, sort, checks: 0 }
    }

    pub fn due_at(self, due_ms: i64) -> Self {
        Self { due_ms, ..self }
    }

    pub fn queue(&self) -> QueueKey {
        QueueKey { topic: self.topic, queue: self.queue }
    }
}

#[derive(Debug, Default)]
pub struct Schedule {
    table: Table,
    /// For each sort, by due time. Those due together stay in the order in which they were sent.
    due: [BTreeSet<(i64, LogPosition)>; 2],
    pub counts: IdMap<(TopicId, Sort), u64>,
}

impl Schedule {
    pub fn get(&self, id: LogPosition) -> Option<Held> {
        self.table.get(id).copied()
    }

    pub fn from(&self, id: LogPosition) -> impl Iterator<Item = &Held> {
        self.table.from(id)
    }

    /// Adds a message, or replaces it, and has it fall due.
    pub fn put(&mut self, held: Held) {
        if let Some(old) = self.table.insert(held) {
            self.due[old.sort as usize].remove(&(old.due_ms, old.id));
        } else {
            *self.counts.entry((held.topic, held.sort)).or_default() += 1;
        }
        if held.due_ms != NEVER {
            self.due[held.sort as usize].insert((held.due_ms, held.id));
        }
    }

    pub fn remove(&mut self, id: LogPosition) {
        if let Some(held) = self.table.remove(id) {
            self.due[held.sort as usize].remove(&(held.due_ms, id));
            let count = self.counts.get_mut(&(held.topic, held.sort)).expect("it was counted");
            *count -= 1;
            if *count == 0 {
                self.counts.remove(&(held.topic, held.sort));
            }
        }
    }

    pub fn next_due_ms(&self, sort: Sort) -> Option<i64> {
        self.due[sort as usize].first().map(|&(due_ms, _)| due_ms)
    }

    /// The earliest that is due. It stays held, and does not fall due again unless it is put back.
    pub fn take_due(&mut self, sort: Sort, now_ms: i64) -> Option<Held> {
        self.next_due_ms(sort).filter(|&due_ms| due_ms <= now_ms)?;
        let (_, id) = self.due[sort as usize].pop_first()?;
        self.get(id)
    }
}
