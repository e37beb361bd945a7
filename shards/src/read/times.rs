//! When messages were stored.

use super::blocks::Grain;
use super::{Caches, Miss, Stall};
use crate::ids::QueueKey;
use crate::index::Queues;
use crate::log::{batch, segment};

/// It keeps what it has found across cache misses.
#[derive(Debug)]
pub struct TimeList {
    wanted: Vec<(QueueKey, u64)>,
    found: Vec<Option<i64>>,
}

impl TimeList {
    pub fn new(wanted: Vec<(QueueKey, u64)>) -> Self {
        Self { found: Vec::with_capacity(wanted.len()), wanted }
    }

    /// An offset that is outside its queue, or lost, has no time.
    pub fn run(&mut self, queues: &Queues, caches: &mut Caches) -> Result<Vec<Option<i64>>, Miss> {
        for &(key, offset) in &self.wanted[self.found.len()..] {
            let queue = queues.get(key);
            let is_there = (queue.min_offset()..queue.max_offset()).contains(&offset);
            self.found.push(match is_there.then(|| caches.entry(queue, offset)) {
                Some(Ok(entry)) => Some(entry.store_ms),
                Some(Err(Stall::Miss(miss))) => return Err(miss),
                Some(Err(Stall::Damaged { .. })) | None => None,
            });
        }
        Ok(std::mem::take(&mut self.found))
    }
}

pub fn log_start(caches: &mut Caches) -> Result<Option<i64>, Miss> {
    let Some(&oldest) = caches.segments.front() else { return Ok(None) };
    let header =
        caches.unchecked(oldest.base + segment::HEADER_BYTES, batch::HEADER_BYTES as u64, Grain::Fine)?;
    let first_ms = header.and_then(|header| batch::time_in(&header));
    Ok(first_ms.or(Some(oldest.stamp.time_ms)).filter(|&time_ms| time_ms > 0))
}
