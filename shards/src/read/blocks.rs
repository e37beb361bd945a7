//! The cache for cold reads. Direct I/O leaves caching to us, and queues are interleaved in the log, so
//! without it every consumer would read the same blocks again.

use std::collections::{HashSet, VecDeque};
use std::num::NonZeroUsize;

use bytes::Bytes;
use foldhash::fast::FixedState;
use lru::LruCache;

use crate::ids::LogPosition;

pub const BLOCK_BYTES: u64 = 256 << 10;
const READ_AHEAD_BLOCKS: u32 = 4;
/// Enough for the largest record, and for the loads that finish beside it.
const MIN_BLOCKS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum FileKey {
    Log(LogPosition),
    Index(LogPosition),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BlockKey {
    pub file: FileKey,
    number: u32,
}

impl BlockKey {
    #[inline]
    pub fn containing(file: FileKey, at: u64) -> Self {
        Self { file, number: (at / BLOCK_BYTES) as u32 }
    }

    #[inline]
    pub fn start(self) -> u64 {
        u64::from(self.number) * BLOCK_BYTES
    }
}

#[derive(Debug)]
struct Block {
    /// Short at the end of a file, and where the log had come no further.
    bytes: Bytes,
    used: bool,
}

#[derive(Debug)]
pub struct BlockCache {
    blocks: LruCache<BlockKey, Block, FixedState>,
    /// Blocks to load, oldest wish first.
    wanted: VecDeque<BlockKey>,
    /// Those, and the ones being loaded.
    coming: HashSet<BlockKey, FixedState>,
}

impl BlockCache {
    pub fn new(capacity_bytes: usize) -> Self {
        let capacity =
            NonZeroUsize::new(MIN_BLOCKS.max(capacity_bytes / BLOCK_BYTES as usize)).expect("a minimum");
        Self {
            blocks: LruCache::with_hasher(capacity, FixedState::default()),
            wanted: VecDeque::new(),
            coming: HashSet::default(),
        }
    }

    /// The block, if it is cached with at least `len` bytes. Otherwise it becomes wanted.
    ///
    /// A sequential reader has the following blocks loaded too, up to the file offset `ahead_limit`.
    #[inline]
    pub fn get(&mut self, key: BlockKey, len: usize, ahead_limit: u64) -> Option<&Bytes> {
        match self.blocks.get_mut(&key).filter(|block| block.bytes.len() >= len) {
            Some(block) if block.used => {}
            Some(block) => {
                block.used = true;
                self.read_ahead(key, ahead_limit);
            }
            None => {
                self.want(key);
                return None;
            }
        }
        self.blocks.peek(&key).map(|block| &block.bytes)
    }

    fn read_ahead(&mut self, key: BlockKey, limit: u64) {
        let previous = BlockKey { number: key.number.wrapping_sub(1), ..key };
        if self.blocks.peek(&previous).is_some_and(|block| block.used) {
            for number in key.number + 1..=key.number + READ_AHEAD_BLOCKS {
                let next = BlockKey { number, ..key };
                if next.start() < limit && !self.blocks.contains(&next) {
                    self.want(next);
                }
            }
        }
    }

    fn want(&mut self, key: BlockKey) {
        if self.coming.insert(key) {
            self.wanted.push_back(key);
        }
    }

    pub fn has_wanted(&self) -> bool {
        !self.wanted.is_empty()
    }

    pub fn next_wanted(&mut self) -> Option<BlockKey> {
        self.wanted.pop_front()
    }

    /// Ends a load that [`Self::next_wanted`] began. `None` means that it failed.
    pub fn loaded(&mut self, key: BlockKey, bytes: Option<Bytes>) {
        self.coming.remove(&key);
        if let Some(bytes) = bytes {
            self.blocks.put(key, Block { bytes, used: false });
        }
    }
}
