//! Group commit: requests gather while a write is in flight, and then become one batch.
//!
//! Offsets are assigned as the batch is encoded, which is after its space is certain. Nothing of a batch
//! shows, to its producers or to any reader, until it is committed.

use std::collections::VecDeque;
use std::time::Duration;

use hypergol_remoting::batch;
use hypergol_remoting::record::{Record, body_crc};

use super::state::State;
use crate::IdMap;
use crate::filter::TagHash;
use crate::host::Now;
use crate::ids::{Handle, QueueKey};
use crate::index::{Entry, Queue};
use crate::log::batch::{Batch, BatchWriter, Kind, Label, Size, Stamp};
use crate::log::segment::Tip;
use crate::offsets::OffsetKey;
use crate::request::{Append, Completion, Content, MAX_APPEND_BYTES, Outcome, Refusal, Stored, Ticket};

/// A larger batch would write no faster, and would hold the core longer while it is encoded.
const TARGET_BATCH_BYTES: usize = 2 << 20;
/// How many rows of each sort a batch carries at most.
pub const MAX_ROWS: usize = 4096;

#[derive(Debug)]
struct Pending {
    ticket: Ticket,
    append: Append,
    size: Size,
}

/// The state records of the next batch.
#[derive(Debug, Default)]
pub struct Rows {
    pub offsets: Vec<u8>,
    pub queue_ends: Vec<u8>,
}

impl Rows {
    fn records(&self) -> impl Iterator<Item = (Kind, &[u8])> {
        let records = [(Kind::CONSUMER_OFFSETS, &self.offsets[..]), (Kind::QUEUE_ENDS, &self.queue_ends[..])];
        records.into_iter().filter(|(_, rows)| !rows.is_empty())
    }

    fn size(&self) -> Size {
        self.records().fold(Size::default(), |size, (_, rows)| size + Size::of_record(rows.len()))
    }
}

#[derive(Debug, Default)]
pub struct GroupCommit {
    appends: VecDeque<Pending>,
    confirms: VecDeque<(Ticket, OffsetKey)>,
    rows: Rows,
    /// The answers that the batch in the making, or in flight, will release.
    completions: Vec<Completion>,
    /// The batch's records are grouped by queue, so that a pull reply needs few slices.
    runs: Vec<(QueueKey, Size)>,
    run_of: IdMap<QueueKey, usize>,
    /// The run of each append that the batch takes.
    taken: Vec<usize>,
    /// Index entries of the open segment.
    pub open_entries: usize,
}

impl GroupCommit {
    pub fn confirm_offset(&mut self, ticket: Ticket, key: OffsetKey) {
        self.confirms.push_back((ticket, key));
    }

    /// Whether some client waits for a write.
    pub fn has_waiters(&self) -> bool {
        !(self.appends.is_empty() && self.confirms.is_empty() && self.completions.is_empty())
    }

    pub fn has_staged_rows(&self) -> bool {
        self.rows.size().records > 0
    }

    pub fn into_tickets(self) -> impl Iterator<Item = Ticket> {
        let waiting = self.appends.into_iter().map(|pending| pending.ticket);
        let confirms = self.confirms.into_iter().map(|(ticket, _)| ticket);
        self.completions.into_iter().map(|completion| completion.ticket).chain(waiting).chain(confirms)
    }

    /// The least room that the next batch needs.
    pub fn least_len(&self) -> usize {
        (self.rows.size() + self.appends.front().map(|pending| pending.size).unwrap_or_default()).batch_len()
    }

    /// Chooses the appends of the next batch, and returns its size.
    pub fn plan(&mut self, room: usize) -> Size {
        let limit = room.min(TARGET_BATCH_BYTES).max(self.least_len());
        let mut total = self.rows.size();
        for pending in &self.appends {
            if (total + pending.size).batch_len() > limit {
                break;
            }
            total += pending.size;
            let run = *self.run_of.entry(pending.append.queue).or_insert_with(|| {
                self.runs.push((pending.append.queue, Size::default()));
                self.runs.len() - 1
            });
            self.runs[run].1 += pending.size;
            self.taken.push(run);
        }
        total
    }
}

fn batch_entries(body: &[u8]) -> impl Iterator<Item = batch::Entry<'_>> {
    batch::entries(body).map(|entry| entry.expect("the handler checked the batch"))
}

impl State {
    #[inline]
    pub(super) fn accept_append(&mut self, ticket: Ticket, append: Append) {
        let Some(queue) = self.queues.get_or_create(append.queue, &self.catalog) else {
            return self.outbox.push(ticket, Outcome::Refused(Refusal::TopicGone));
        };
        let size_of = |body: &[u8], properties: &[u8]| {
            Size::of_record(append.origin.record_len(queue.topic.len(), body.len(), properties.len()))
        };
        let size = match &append.content {
            Content::One { body, properties, .. } => size_of(body, properties),
            Content::Batch(body) => batch_entries(body)
                .fold(Size::default(), |size, entry| size + size_of(entry.body, entry.properties)),
        };
        if size.batch_len() > MAX_APPEND_BYTES {
            return self.outbox.push(ticket, Outcome::Refused(Refusal::TooLarge));
        }
        self.commit.appends.push_back(Pending { ticket, append, size });
    }

    pub fn refuse_appends(&mut self, refusal: &Refusal) {
        for pending in self.commit.appends.drain(..) {
            self.outbox.push(pending.ticket, Outcome::Refused(refusal.clone()));
        }
    }

    /// Gathers the state records of the next batch, unless some still wait for room.
    pub fn stage_rows(&mut self) {
        let commit = &mut self.commit;
        if commit.has_staged_rows() {
            return;
        }
        for (ticket, key) in commit.confirms.drain(..commit.confirms.len().min(MAX_ROWS)) {
            self.offsets.put_row(key, &mut commit.rows.offsets);
            commit.completions.push(Completion { ticket, outcome: Outcome::Done });
        }
        self.offsets.take_unwritten(MAX_ROWS, &mut commit.rows.offsets);
        self.checkpoints.stage_slice(&self.queues, &self.offsets, &mut commit.rows);
    }

    /// Fills the batch that [`GroupCommit::plan`] chose.
    pub fn encode(&mut self, writer: &mut BatchWriter, now: Now) -> Stamp {
        // Search by time needs store times that never decrease, whatever the clock does.
        let time_ms = now.wall_ms.max(self.last_segment().stamp.time_ms);
        let commit = &mut self.commit;
        let mut cursor = Size::default();
        for (kind, rows) in commit.rows.records() {
            writer.put_bytes(&mut cursor, kind.into(), rows);
        }
        commit.rows.offsets.clear();
        commit.rows.queue_ends.clear();
        for (_, run) in &mut commit.runs {
            let size = std::mem::replace(run, cursor);
            cursor += size;
        }

        for (run, Pending { ticket, append, size }) in
            commit.taken.iter().zip(commit.appends.drain(..commit.taken.len()))
        {
            let queue = self.queues.get_mut(append.queue).expect("accepting an append creates its queue");
            let mut stored = Stored { queue_offset: queue.next_offset(), ..Stored::default() };
            let mut put = |queue: &mut Queue, entry: batch::Entry<'_>, tag: TagHash| {
                let label =
                    Label { kind: Kind::MESSAGE, queue: append.queue, queue_offset: queue.next_offset() };
                let mut record = Record {
                    origin: append.origin,
                    topic: queue.topic.as_bytes(),
                    queue_id: append.queue.queue.into(),
                    queue_offset: label.queue_offset,
                    log_offset: 0,
                    store_ms: time_ms,
                    flag: entry.flag,
                    body_crc: body_crc(entry.body),
                    body: entry.body,
                    properties: entry.properties,
                };
                let extent =
                    writer.put(&mut commit.runs[*run].1, label, record.encoded_len(), |out, position| {
                        record.log_offset = Handle::new(self.id, position).0;
                        record.encode(out);
                    });
                queue.push(Entry { extent, store_ms: time_ms, tag: Some(tag) });
                Handle::new(self.id, extent.position)
            };
            match &append.content {
                Content::One { flag, tag, body, properties } => {
                    stored.first = put(queue, batch::Entry { flag: *flag, body, properties }, *tag);
                }
                Content::Batch(body) => {
                    let mut handles = batch_entries(body)
                        .map(|entry| put(queue, entry, TagHash::in_properties(entry.properties)));
                    stored.first = handles.next().expect("the handler refuses an empty batch");
                    stored.rest.reserve_exact(size.records - 1);
                    stored.rest.extend(handles);
                }
            }
            commit.open_entries += size.records;
            commit.completions.push(Completion { ticket, outcome: Outcome::Stored(stored) });
        }
        commit.taken.clear();
        commit.run_of.clear();

        let checkpoint = self.checkpoints.on_batch(writer.position());
        Stamp { epoch: self.catalog.epoch(), catalog: self.catalog.position(), checkpoint, time_ms }
    }

    /// Shows a written batch to readers, and answers its requests.
    pub fn publish(&mut self, batch: Batch, now: Duration) {
        let segment = self.caches.segments.back_mut().expect("a batch lies in a segment");
        (segment.tip, segment.stamp) = (Tip { end: batch.end(), crc: batch.header.crc }, batch.header.stamp);
        if !self.commit.runs.is_empty() {
            self.caches.tail.push(batch.position, batch.bytes);
        }
        // Consumers first: a producer that hears a little later loses less.
        while let Some((key, _)) = self.commit.runs.pop() {
            if let Some(queue) = self.queues.get_mut(key) {
                queue.commit();
                self.wake_pulls(key, now);
            }
        }
        self.outbox.append(&mut self.commit.completions);
    }
}
