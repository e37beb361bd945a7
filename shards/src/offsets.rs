//! Consumer offsets. A commit shows at once, and reaches the log with a later batch.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::BufMut;
use hypergol_remoting::reader::{Reader, Truncated};

use crate::IdMap;
use crate::ids::{GroupId, QueueKey};

/// How long a commit waits for a batch to ride on. With the write, it is durable within 100 ms.
const LINGER: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct OffsetKey {
    pub group: GroupId,
    pub queue: QueueKey,
}

#[derive(Debug)]
struct Slot {
    offset: u64,
    unwritten: bool,
}

#[derive(Debug, Default)]
pub struct Offsets {
    slots: IdMap<OffsetKey, Slot>,
    unwritten: VecDeque<OffsetKey>,
    write_by: Option<Duration>,
}

impl Offsets {
    pub fn get(&self, key: OffsetKey) -> Option<u64> {
        self.slots.get(&key).map(|slot| slot.offset)
    }

    pub fn keys(&self) -> impl Iterator<Item = OffsetKey> {
        self.slots.keys().copied()
    }

    /// A commit overwrites, and so may move backwards.
    pub fn commit(&mut self, key: OffsetKey, offset: u64, now: Duration) {
        if self.get(key) == Some(offset) {
            return;
        }
        let before = self.slots.insert(key, Slot { offset, unwritten: true });
        if !before.is_some_and(|slot| slot.unwritten) {
            self.unwritten.push_back(key);
            self.write_by.get_or_insert(now + LINGER);
        }
    }

    /// When the unwritten commits need a batch of their own.
    pub fn write_by(&self) -> Option<Duration> {
        self.write_by
    }

    pub fn unwritten_count(&self) -> usize {
        self.unwritten.len()
    }

    /// Appends rows for the `limit` commits that have waited longest.
    pub fn take_unwritten(&mut self, limit: usize, rows: &mut Vec<u8>) {
        for _ in 0..limit {
            let Some(key) = self.unwritten.pop_front() else { break };
            self.slots.entry(key).and_modify(|slot| slot.unwritten = false);
            self.put_row(key, rows);
        }
        self.write_by = self.write_by.filter(|_| !self.unwritten.is_empty());
    }

    /// Appends the offset as it is now, so that a later row in the log is never the staler one.
    pub fn put_row(&self, key: OffsetKey, rows: &mut Vec<u8>) {
        if let Some(offset) = self.get(key) {
            rows.put_u32(key.group.0);
            key.queue.encode(rows);
            rows.put_u64(offset);
        }
    }

    pub fn replay(&mut self, rows: &[u8]) -> Result<(), Truncated> {
        let mut reader = Reader::new(rows);
        while !reader.is_empty() {
            let key = OffsetKey { group: GroupId(reader.u32()?), queue: QueueKey::decode(&mut reader)? };
            self.slots.insert(key, Slot { offset: reader.u64()?, unwritten: false });
        }
        Ok(())
    }

    pub fn retain(&mut self, is_live: impl Fn(OffsetKey) -> bool) {
        self.slots.retain(|&key, _| is_live(key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commits_coalesce_into_one_row_with_the_first_deadline_and_the_last_value() {
        let key = OffsetKey { group: GroupId(1), queue: QueueKey::default() };
        let (mut offsets, mut rows) = (Offsets::default(), Vec::new());
        offsets.commit(key, 9, Duration::ZERO);
        offsets.commit(key, 4, Duration::from_millis(10));
        assert_eq!(offsets.write_by(), Some(LINGER));
        offsets.take_unwritten(10, &mut rows);
        assert_eq!(rows.len(), 18);

        offsets.commit(key, 4, Duration::from_millis(20));
        assert_eq!(offsets.write_by(), None);
        let mut recovered = Offsets::default();
        recovered.replay(&rows).unwrap();
        assert_eq!(recovered.get(key), Some(4));
    }
}
