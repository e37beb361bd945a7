//! Finding messages by position and by key.

use bytes::Bytes;
use hypergol_remoting::properties;
use hypergol_remoting::reader::Reader;
use hypergol_remoting::record::Record;

use super::blocks::Grain;
use super::{Caches, Miss, Stall};
use crate::catalog::Catalog;
use crate::ids::{LogPosition, QueueKey, TopicId};
use crate::index::Queues;
use crate::index::file::{self as index_file, Summary};
use crate::index::keys::{KeyEntry, KeyHash, bucket_of, words};
use crate::request::{KeyKind, KeyQuery, MAX_APPEND_BYTES, MAX_FOUND_BYTES};

pub struct Lookup<'a> {
    pub caches: &'a mut Caches,
    pub queues: &'a Queues,
    pub catalog: &'a Catalog,
}

/// A message that its queue vouches for.
pub struct Verified {
    pub topic: TopicId,
    pub store_ms: i64,
    pub bytes: Bytes,
}

impl Lookup<'_> {
    /// The message that starts at `position`, which may come from a client and be anything.
    ///
    /// What lies there says which queue offset it has, and that offset's index entry must point back. So
    /// bytes inside a body cannot pass, however much they look like a record.
    pub fn message_at(&mut self, position: LogPosition) -> Result<Option<Verified>, Miss> {
        let size =
            self.caches.unchecked(position, 4, Grain::Fine)?.and_then(|size| Reader::new(&size).u32().ok());
        let Some(size) = size.filter(|&size| size as usize <= MAX_APPEND_BYTES) else { return Ok(None) };
        let Some(bytes) =
            self.caches.unchecked(position, size.into(), Grain::Fine)?.map(super::Slice::into_bytes)
        else {
            return Ok(None);
        };
        let claim = Record::parse(&bytes).ok().and_then(|record| {
            let topic = self.catalog.topic(str::from_utf8(record.topic).ok()?)?.id;
            let queue = self.queues.get(QueueKey { topic, queue: record.queue_id.try_into().ok()? });
            (queue.min_offset()..queue.max_offset()).contains(&record.queue_offset).then_some((
                topic,
                queue,
                record.queue_offset,
            ))
        });
        let Some((topic, queue, offset)) = claim else { return Ok(None) };
        match self.caches.entry(queue, offset) {
            Ok(entry) if entry.extent.position == position && entry.extent.crc == crc32fast::hash(&bytes) => {
                Ok(Some(Verified { topic, store_ms: entry.store_ms, bytes }))
            }
            Err(Stall::Miss(miss)) => Err(miss),
            _ => Ok(None),
        }
    }

    /// The positions in a segment that have a key with this hash, oldest first.
    fn candidates(&mut self, segment: Summary, hash: u32) -> Result<Vec<LogPosition>, Miss> {
        let mut positions = Vec::new();
        let mut consider =
            |entry: KeyEntry| positions.extend((entry.hash == hash).then(|| segment.base + entry.at.into()));
        match (segment.sealed, self.queues.unsealed_keys.get(&segment.base)) {
            (Some(sealed), _) => {
                let mut bucket_start = |bucket: usize| {
                    let (slot, index) = sealed.bucket_start_slot(bucket);
                    Ok(index_file::decode_bucket_start(self.caches.index_slot(segment.base, slot)?, index))
                };
                for slot in bucket_start(bucket_of(hash))?..bucket_start(bucket_of(hash) + 1)? {
                    index_file::decode_keys(self.caches.index_slot(segment.base, slot)?)
                        .for_each(&mut consider);
                }
            }
            (None, Some(keys)) => keys.bucket(bucket_of(hash)).iter().copied().for_each(consider),
            (None, None) => {}
        }
        // A message's id, keys and tag may be the same.
        positions.dedup();
        Ok(positions)
    }
}

/// A query in progress. It goes from the newest message back.
#[derive(Debug)]
pub struct KeySearch {
    query: KeyQuery,
    /// The segments from here on have been opened.
    opened_from: LogPosition,
    /// Of the segment opened last.
    candidates: Vec<LogPosition>,
    /// This many of them are known not to be too new. The rest are narrowed by binary search.
    not_too_new: usize,
    found: Vec<Bytes>,
    found_bytes: usize,
}

impl KeySearch {
    pub fn new(query: KeyQuery) -> Self {
        Self {
            query,
            opened_from: LogPosition(u64::MAX),
            candidates: Vec::new(),
            not_too_new: 0,
            found: Vec::new(),
            found_bytes: 0,
        }
    }

    pub fn run(&mut self, lookup: &mut Lookup<'_>) -> Result<Vec<Bytes>, Miss> {
        let (begin_ms, end_ms) = (*self.query.times_ms.start(), *self.query.times_ms.end());
        while self.found.len() < self.query.max_messages && self.found_bytes < MAX_FOUND_BYTES {
            if self.not_too_new < self.candidates.len() {
                let middle = self.not_too_new.midpoint(self.candidates.len());
                match lookup.message_at(self.candidates[middle])? {
                    Some(message) if message.store_ms > end_ms => self.candidates.truncate(middle),
                    Some(_) => self.not_too_new = middle + 1,
                    None => drop(self.candidates.remove(middle)),
                }
            } else if let Some(&position) = self.candidates.last() {
                let message = lookup.message_at(position)?;
                self.candidates.pop();
                match message {
                    Some(message) if message.store_ms < begin_ms => break,
                    Some(message) if self.matches(&message) => {
                        self.found_bytes += message.bytes.len();
                        self.found.push(message.bytes);
                    }
                    _ => {}
                }
            } else {
                let segments = &lookup.caches.segments;
                // A segment starts no earlier than the one before it ends.
                let starting_in_time =
                    segments.partition_point(|segment| segment.stamp.time_ms <= end_ms) + 1;
                let unopened = segments.partition_point(|segment| segment.base < self.opened_from);
                let next = unopened.min(starting_in_time).checked_sub(1).map(|number| segments[number]);
                let Some(segment) = next.filter(|segment| segment.stamp.time_ms >= begin_ms) else { break };
                self.candidates =
                    lookup.candidates(segment, KeyHash::of(&self.query.key).within(self.query.topic))?;
                self.opened_from = segment.base;
                self.not_too_new = if segment.stamp.time_ms <= end_ms { self.candidates.len() } else { 0 };
            }
        }
        Ok(std::mem::take(&mut self.found))
    }

    fn matches(&self, message: &Verified) -> bool {
        let Ok(record) = Record::parse(&message.bytes) else { return false };
        let (key, value) = (&self.query.key[..], |name| properties::get(record.properties, name));
        message.topic == self.query.topic
            && match self.query.kind {
                KeyKind::Unique => value(properties::UNIQ_KEY) == Some(key),
                KeyKind::Tag => value(properties::TAGS) == Some(key),
                KeyKind::Key => {
                    value(properties::KEYS).is_some_and(|keys| words(keys).any(|word| word == key))
                }
            }
    }
}
