//! Reading messages. A read never waits: it runs over the caches, and on a miss it names the block that
//! it needs and is run again once that is loaded. So hot and cold reads are the same code.

pub mod blocks;
pub mod lookup;
pub mod parked;
pub mod pull;
pub mod search;
pub mod tail;
pub mod times;

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use self::blocks::{BlockCache, BlockKey, FileKey, Grain};
use self::tail::TailCache;
use crate::ids::LogPosition;
use crate::index::file::{self as index_file, SLOT_BYTES, Summary};
use crate::index::{Entry, Place, Queue};
use crate::log::batch::Extent;
use crate::meters::CacheReads;

/// The block that a read needs next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Miss(pub BlockKey);

/// Why a read of a queue cannot go on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stall {
    Miss(Miss),
    Damaged { offset: u64, position: Option<LogPosition> },
}

impl From<Miss> for Stall {
    fn from(miss: Miss) -> Self {
        Self::Miss(miss)
    }
}

/// Bytes of the log, in a cached buffer.
pub struct Slice<'a> {
    pub buffer: &'a Bytes,
    pub range: Range<usize>,
}

impl std::ops::Deref for Slice<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

impl Slice<'_> {
    pub fn into_bytes(self) -> Bytes {
        self.buffer.slice(self.range)
    }
}

/// The committed log, as far as it is in memory.
#[derive(Debug)]
pub struct Caches {
    /// Oldest first. The last may be open.
    pub segments: VecDeque<Summary>,
    pub tail: TailCache,
    pub blocks: BlockCache,
    pub reads: CacheReads,
}

impl Caches {
    pub fn segment_holding(&self, position: LogPosition) -> Option<&Summary> {
        self.segments.get(self.segments.partition_point(|segment| segment.base <= position).checked_sub(1)?)
    }

    #[inline]
    pub fn index_slot(&mut self, segment: LogPosition, slot: u32) -> Result<&[u8; SLOT_BYTES], Miss> {
        let at = index_file::slot_offset(slot);
        let key = BlockKey::containing(FileKey::Index(segment), Grain::Fine, at);
        let at = (at - key.start()) as usize;
        let block = self.blocks.get(key, at + SLOT_BYTES, 0).ok_or(Miss(key))?;
        Ok(block[at..].first_chunk().expect("the block is long enough"))
    }

    #[inline]
    pub fn entry(&mut self, queue: &Queue, offset: u64) -> Result<Entry, Stall> {
        match queue.place(offset) {
            Place::Memory(entry) => Ok(entry),
            Place::File { segment, slot } => {
                Ok(index_file::decode_entry(segment, self.index_slot(segment, slot)?))
            }
            Place::Lost => Err(Stall::Damaged { offset, position: None }),
        }
    }

    /// A record's bytes, or `None` if it is damaged. Those that come from the disk are checked.
    #[inline]
    pub fn record(&mut self, extent: Extent, grain: Grain) -> Result<Option<Slice<'_>>, Miss> {
        let is_trusted = self.is_in_tail(extent.position);
        let slice = self.unchecked(extent.position, extent.len.into(), grain)?;
        Ok(slice.filter(|slice| is_trusted || crc32fast::hash(slice) == extent.crc))
    }

    #[inline]
    fn is_in_tail(&self, position: LogPosition) -> bool {
        self.tail.start().is_some_and(|start| start <= position)
    }

    /// `None` if no record can lie there.
    #[inline]
    pub fn unchecked(
        &mut self,
        position: LogPosition,
        len: u64,
        grain: Grain,
    ) -> Result<Option<Slice<'_>>, Miss> {
        if len == 0 {
            return Ok(None);
        }
        if self.is_in_tail(position) {
            self.reads.tail += 1;
            let found = self.tail.find(position).filter(|(buffer, at)| at + len as usize <= buffer.len());
            return Ok(found.map(|(buffer, at)| Slice { buffer, range: at..at + len as usize }));
        }
        let segment =
            self.segment_holding(position).copied().filter(|segment| position + len <= segment.tip.end);
        segment.map(|segment| self.cold(segment, position - segment.base, len, grain)).transpose()
    }

    fn cold(&mut self, segment: Summary, at: u64, len: u64, grain: Grain) -> Result<Slice<'_>, Miss> {
        let file = FileKey::Log(segment.base);
        let ahead_limit =
            self.tail.start().map_or(segment.tip.end, |start| start.min(segment.tip.end)) - segment.base;
        let (first, end) = (BlockKey::containing(file, grain, at), at + len);
        let (mut key, mut ahead_limit) = (first, ahead_limit);
        // A read waits for one block alone. If it needed two at once, a crowded cache might never have both.
        if end > first.end() {
            key = BlockKey::covering(file, at, len);
            self.blocks.join(key, end, first, std::mem::take(&mut ahead_limit));
        }
        let range = (at - key.start()) as usize..(end - key.start()) as usize;
        let buffer = self.blocks.get(key, range.end, ahead_limit);
        *if buffer.is_some() { &mut self.reads.blocks } else { &mut self.reads.missed } += 1;
        Ok(Slice { buffer: buffer.ok_or(Miss(key))?, range })
    }
}
