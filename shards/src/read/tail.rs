//! The buffers of the latest writes, which is where nearly every pull is served from.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::host::PAGE_BYTES;
use crate::ids::LogPosition;

#[derive(Debug)]
pub struct TailCache {
    batches: VecDeque<(LogPosition, Bytes)>,
    used_bytes: usize,
    capacity_bytes: usize,
}

/// Buffers are page-aligned, so even the smallest takes a page, and alignment may waste as much again.
fn footprint(batch: &Bytes) -> usize {
    batch.len() + PAGE_BYTES as usize
}

impl TailCache {
    pub fn new(capacity_bytes: usize) -> Self {
        Self { batches: VecDeque::new(), used_bytes: 0, capacity_bytes }
    }

    pub fn push(&mut self, position: LogPosition, batch: Bytes) {
        self.used_bytes += footprint(&batch);
        self.batches.push_back((position, batch));
        while self.used_bytes > self.capacity_bytes {
            let (_, oldest) = self.batches.pop_front().expect("something uses the bytes");
            self.used_bytes -= footprint(&oldest);
        }
    }

    pub fn start(&self) -> Option<LogPosition> {
        self.batches.front().map(|&(position, _)| position)
    }

    /// The batch that holds a committed `position`, and where in it that is.
    #[inline]
    pub fn find(&self, position: LogPosition) -> Option<(&Bytes, usize)> {
        let (start, batch) = match self.batches.back()? {
            newest @ (start, _) if *start <= position => newest,
            _ => {
                &self.batches[self.batches.partition_point(|&(start, _)| start <= position).checked_sub(1)?]
            }
        };
        Some((batch, (position - *start) as usize))
    }
}
