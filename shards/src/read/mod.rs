//! Reading messages. A read never waits: it runs over the caches, and on a miss it names the block that
//! it needs and is run again once that is loaded. So hot and cold reads are the same code.

pub mod blocks;
pub mod parked;
pub mod pull;
pub mod search;
pub mod tail;

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

use self::blocks::{BLOCK_BYTES, BlockCache, BlockKey, FileKey};
use self::tail::TailCache;
use crate::ids::LogPosition;
use crate::index::file::{self as index_file, Summary};
use crate::index::{Entry, Place, Queue};
use crate::log::batch::Extent;

/// Why a read cannot go on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stall {
    Miss(BlockKey),
    Damaged { offset: u64, position: Option<LogPosition> },
}

/// A record inside a cached buffer.
pub enum Slice<'a> {
    Within {
        buffer: &'a Bytes,
        at: usize,
    },
    /// It straddled blocks.
    Joined(Bytes),
}

/// The committed log, as far as it is in memory.
#[derive(Debug)]
pub struct Caches {
    /// Oldest first. The last may be open.
    pub segments: VecDeque<Summary>,
    pub tail: TailCache,
    pub blocks: BlockCache,
}

impl Caches {
    pub fn segment_holding(&self, position: LogPosition) -> Option<&Summary> {
        self.segments.get(self.segments.partition_point(|segment| segment.base <= position).checked_sub(1)?)
    }

    #[inline]
    pub fn entry(&mut self, queue: &Queue, offset: u64) -> Result<Entry, Stall> {
        let lost = Stall::Damaged { offset, position: None };
        match queue.place(offset) {
            Place::Memory(entry) => Ok(entry),
            Place::Lost => Err(lost),
            Place::File { segment, slot } => {
                let at = index_file::slot_offset(slot);
                let key = BlockKey::containing(FileKey::Index(segment), at);
                let at = (at - key.start()) as usize;
                let block = self.blocks.get(key, at + 1, 0).ok_or(Stall::Miss(key))?;
                index_file::decode_entry(segment, &block[at..]).map_err(|_| lost)
            }
        }
    }

    /// A record's bytes. Those that come from the disk are checked first.
    #[inline]
    pub fn record(&mut self, offset: u64, extent: Extent) -> Result<Slice<'_>, Stall> {
        let damaged = Stall::Damaged { offset, position: Some(extent.position) };
        if extent.len == 0 {
            return Err(damaged);
        }
        if self.tail.start().is_some_and(|start| start <= extent.position) {
            let (buffer, at) = self.tail.find(extent.position).expect("the tail reaches to the log's end");
            return Ok(Slice::Within { buffer, at });
        }
        let segment = *self.segment_holding(extent.position).ok_or(damaged)?;
        let slice = self.cold(segment, extent.position - segment.base, extent.len.into())?;
        let bytes = match &slice {
            Slice::Within { buffer, at } => &buffer[*at..][..extent.len as usize],
            Slice::Joined(bytes) => bytes,
        };
        if crc32fast::hash(bytes) == extent.crc { Ok(slice) } else { Err(damaged) }
    }

    fn cold(&mut self, segment: Summary, at: u64, len: u64) -> Result<Slice<'_>, Stall> {
        let file = FileKey::Log(segment.base);
        let ahead_limit =
            self.tail.start().map_or(segment.tip.end, |start| start.min(segment.tip.end)) - segment.base;
        let first = BlockKey::containing(file, at);
        let range_in = |key: BlockKey| {
            at.saturating_sub(key.start()) as usize..BLOCK_BYTES.min(at + len - key.start()) as usize
        };
        if at + len <= first.start() + BLOCK_BYTES {
            let buffer =
                self.blocks.get(first, range_in(first).end, ahead_limit).ok_or(Stall::Miss(first))?;
            return Ok(Slice::Within { buffer, at: range_in(first).start });
        }
        let keys =
            (first.start()..at + len).step_by(BLOCK_BYTES as usize).map(|at| BlockKey::containing(file, at));
        // Asking for every block before giving up has the missing ones load together.
        if let Some(last_missing) =
            keys.clone().filter(|&key| self.blocks.get(key, range_in(key).end, ahead_limit).is_none()).last()
        {
            return Err(Stall::Miss(last_missing));
        }
        let mut joined = BytesMut::with_capacity(len as usize);
        for key in keys {
            joined
                .extend_from_slice(&self.blocks.get(key, 0, ahead_limit).expect("just seen")[range_in(key)]);
        }
        Ok(Slice::Joined(joined.freeze()))
    }
}
