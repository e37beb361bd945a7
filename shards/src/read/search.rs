//! Finding an offset by time. Store times never decrease within a shard, so this is a binary search.

use std::ops::Range;

use super::{Caches, Stall};
use crate::ids::QueueKey;
use crate::index::Queue;
use crate::request::Boundary;

#[derive(Debug)]
pub struct TimeSearch {
    pub queue: QueueKey,
    time_ms: i64,
    boundary: Boundary,
    /// What is left to search, kept across cache misses.
    candidates: Range<u64>,
}

impl TimeSearch {
    pub fn new(key: QueueKey, queue: &Queue, time_ms: i64, boundary: Boundary) -> Self {
        Self { queue: key, time_ms, boundary, candidates: 0..queue.max_offset() }
    }

    pub fn run(&mut self, queue: &Queue, caches: &mut Caches) -> Result<u64, Stall> {
        self.candidates.start = self.candidates.start.max(queue.min_offset());
        while !self.candidates.is_empty() {
            let middle = self.candidates.start.midpoint(self.candidates.end);
            let store_ms = match caches.entry(queue, middle) {
                // A lost message has no time. Erring early repeats messages, where erring late would skip them.
                Err(Stall::Damaged { .. }) => i64::MAX,
                entry => entry?.store_ms,
            };
            if store_ms < self.time_ms || store_ms == self.time_ms && self.boundary == Boundary::Upper {
                self.candidates.start = middle + 1;
            } else {
                self.candidates.end = middle;
            }
        }
        Ok(match self.boundary {
            Boundary::Lower => self.candidates.start,
            Boundary::Upper => self.candidates.start.saturating_sub(1).max(queue.min_offset()),
        })
    }
}
