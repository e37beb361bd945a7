//! The cache for cold reads. Direct I/O leaves caching to us, and queues are interleaved in the log, so
//! without it every consumer would read the same blocks again.

use std::collections::{HashSet, VecDeque};

use bytes::Bytes;
use foldhash::fast::FixedState;
use lru::LruCache;

use crate::host::PAGE_BYTES;
use crate::ids::LogPosition;

const READ_AHEAD_BLOCKS: usize = 8;
/// They are wanted this many at a time, so that the device is told of them once.
const READ_AHEAD_STEP: u32 = 4;
/// Enough for the largest record. A read uses a block the moment that it has loaded, so it needs no more.
const MIN_CAPACITY_BYTES: usize = crate::MAX_APPEND_BYTES + (1 << 20);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum FileKey {
    Log(LogPosition),
    Index(LogPosition),
}

/// The size of a block.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Grain {
    /// For lookups and timers, which land anywhere.
    Fine = 16 << 10,
    /// For consumers, which read on.
    Coarse = 256 << 10,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BlockKey {
    pub file: FileKey,
    start: u32,
    len: u32,
}

impl BlockKey {
    #[inline]
    pub fn containing(file: FileKey, grain: Grain, at: u64) -> Self {
        Self { file, start: at as u32 & !(grain as u32 - 1), len: grain as u32 }
    }

    /// The pages of one record, as a block of their own.
    pub fn covering(file: FileKey, at: u64, len: u64) -> Self {
        let start = at - at % PAGE_BYTES;
        Self { file, start: start as u32, len: ((at + len).next_multiple_of(PAGE_BYTES) - start) as u32 }
    }

    #[inline]
    pub fn start(self) -> u64 {
        self.start.into()
    }

    #[inline]
    pub fn end(self) -> u64 {
        self.start() + u64::from(self.len)
    }

    pub(crate) fn len(self) -> usize {
        self.len as usize
    }

    fn next(self) -> Self {
        Self { start: self.start + self.len, ..self }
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
    used_bytes: usize,
    capacity_bytes: usize,
    /// Blocks to load, oldest wish first.
    wanted: VecDeque<BlockKey>,
    /// Those, and the ones being loaded.
    coming: HashSet<BlockKey, FixedState>,
}

impl BlockCache {
    pub fn new(capacity_bytes: usize) -> Self {
        Self {
            blocks: LruCache::unbounded_with_hasher(FixedState::default()),
            used_bytes: 0,
            capacity_bytes: capacity_bytes.max(MIN_CAPACITY_BYTES),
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
        self.blocks.peek_mru().map(|(_, block)| &block.bytes)
    }

    /// Spares `key` its load, up to the file offset `end`, if `first` and the block after it have its bytes.
    /// The copy is cached, so that any number of pulls share it.
    pub fn join(&mut self, key: BlockKey, end: u64, first: BlockKey, ahead_limit: u64) {
        let parts = [first, first.next()].map(|part| (part, (end.min(part.end()) - part.start()) as usize));
        if end <= first.next().end()
            && !self.has(key, (end - key.start()) as usize)
            && parts.iter().all(|&(part, len)| self.has(part, len))
        {
            let mut joined = Vec::with_capacity(key.len());
            for (part, len) in parts {
                let block = self.get(part, len, ahead_limit).expect("just seen");
                joined.extend_from_slice(&block[key.start.saturating_sub(part.start) as usize..len]);
            }
            self.insert(key, joined.into());
        }
    }

    fn has(&self, key: BlockKey, len: usize) -> bool {
        self.blocks.peek(&key).is_some_and(|block| block.bytes.len() >= len)
    }

    fn read_ahead(&mut self, key: BlockKey, limit: u64) {
        let previous = BlockKey { start: key.start.wrapping_sub(key.len), ..key };
        let is_sequential = self.blocks.peek(&previous).is_some_and(|block| block.used);
        if is_sequential && (key.start / key.len).is_multiple_of(READ_AHEAD_STEP) {
            for next in
                std::iter::successors(Some(key.next()), |key| Some(key.next())).take(READ_AHEAD_BLOCKS)
            {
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
        bytes.into_iter().for_each(|bytes| self.insert(key, bytes));
    }

    fn insert(&mut self, key: BlockKey, bytes: Bytes) {
        if self.blocks.put(key, Block { bytes, used: false }).is_none() {
            self.used_bytes += key.len();
        }
        while self.used_bytes > self.capacity_bytes {
            self.used_bytes -= self.blocks.pop_lru().expect("something uses the bytes").0.len();
        }
    }
}
