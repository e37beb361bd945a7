//! Checkpoints restate every queue end and consumer offset, so that recovery need not replay older log.
//!
//! One is written a slice per batch, among the ordinary traffic. Each row holds the value at the time of
//! its own batch, so replaying in log order from the first slice ends in the right state. The header of the
//! batch with the last slice, and of each one after it, names the batch with the first.

use bytes::BufMut;
use hypergol_remoting::reader::{Reader, Truncated};

use super::commit::{MAX_ROWS, Rows};
use crate::catalog::Catalog;
use crate::ids::{LogPosition, QueueKey};
use crate::index::Queues;
use crate::offsets::{OffsetKey, Offsets};

/// Checkpoints take at most this fraction of the log.
const LOG_BYTES_PER_CHECKPOINT_BYTE: u64 = 16;

#[derive(Debug)]
struct Underway {
    start: Option<LogPosition>,
    queues: Vec<QueueKey>,
    offsets: Vec<OffsetKey>,
}

#[derive(Debug)]
pub struct Checkpoints {
    /// Where the latest complete one starts.
    pub latest: LogPosition,
    latest_bytes: u64,
    least_spacing_bytes: u64,
    underway: Option<Underway>,
}

impl Checkpoints {
    pub fn new(segment_bytes: u64) -> Self {
        Self {
            latest: LogPosition::default(),
            latest_bytes: 0,
            least_spacing_bytes: segment_bytes / 4,
            underway: None,
        }
    }

    pub fn is_underway(&self) -> bool {
        self.underway.is_some()
    }

    pub fn is_due(&self, log_end: LogPosition) -> bool {
        let spacing = self.least_spacing_bytes.max(self.latest_bytes * LOG_BYTES_PER_CHECKPOINT_BYTE);
        !self.is_underway() && log_end - self.latest > spacing
    }

    pub fn begin(&mut self, queues: &Queues, offsets: &Offsets) {
        self.underway = Some(Underway {
            start: None,
            queues: queues.keys().collect(),
            offsets: offsets.keys().collect(),
        });
        self.latest_bytes = 0;
    }

    pub fn stage_slice(&mut self, queues: &Queues, offsets: &Offsets, rows: &mut Rows) {
        let Some(underway) = &mut self.underway else { return };
        for key in underway.queues.drain(underway.queues.len().saturating_sub(MAX_ROWS)..) {
            key.encode(&mut rows.queue_ends);
            rows.queue_ends.put_u64(queues.get(key).next_offset());
        }
        for key in underway.offsets.drain(underway.offsets.len().saturating_sub(MAX_ROWS)..) {
            offsets.put_row(key, &mut rows.offsets);
        }
        self.latest_bytes += (rows.queue_ends.len() + rows.offsets.len()) as u64;
    }

    /// Notes that the staged slice goes into the batch at `position`, and returns what its header says.
    pub fn on_batch(&mut self, position: LogPosition) -> LogPosition {
        if let Some(underway) = &mut self.underway {
            let start = *underway.start.get_or_insert(position);
            if underway.queues.is_empty() && underway.offsets.is_empty() {
                (self.latest, self.underway) = (start, None);
            }
        }
        self.latest
    }
}

pub fn replay_queue_ends(rows: &[u8], queues: &mut Queues, catalog: &Catalog) -> Result<(), Truncated> {
    let mut reader = Reader::new(rows);
    while !reader.is_empty() {
        let (key, end) = (QueueKey::decode(&mut reader)?, reader.u64()?);
        if let Some(queue) = queues.get_or_create(key, catalog) {
            queue.skip_to(end);
        }
    }
    Ok(())
}
