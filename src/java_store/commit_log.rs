//! Java's commit log: records back to back, in files that are named after the position of their first byte.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use hypergol_remoting::reader::Reader;
use hypergol_remoting::record::Record;
use hypergol_shards::MAX_APPEND_BYTES;
use hypergol_shards::host::PAGE_BYTES;
use memmap2::{Mmap, MmapMut};
use rustix::fs::OFlags;

/// It marks the rest of a file as unused.
const END_OF_FILE: u32 = 0xCBD4_3194;
/// The largest record that we can store fits, wherever in a page it starts.
const PIECE_BYTES: usize = MAX_APPEND_BYTES + PAGE_BYTES as usize;

#[derive(Debug, Default)]
pub struct CommitLog {
    /// By the position of their first byte. The maps are for looking back at single records.
    files: BTreeMap<u64, (PathBuf, Mmap)>,
}

/// Whole records that follow one another.
pub struct Piece {
    /// A map, as that is aligned for direct I/O.
    buffer: MmapMut,
    /// Of the buffer's first byte.
    position: u64,
    starts: Vec<u32>,
}

pub struct Walk<'a> {
    log: &'a CommitLog,
    pub position: u64,
    end: u64,
    /// One is used again once nobody else has it.
    pieces: Vec<Arc<Piece>>,
}

fn parse(bytes: &[u8], position: u64) -> anyhow::Result<Record<'_>> {
    let record = Record::parse(bytes).ok().filter(|record| record.log_offset == position);
    record.with_context(|| format!("Java's commit log is damaged: no record starts at position {position}"))
}

impl Piece {
    pub fn record_count(&self) -> usize {
        self.starts.len()
    }

    /// Its `log_offset` is its position.
    #[inline]
    pub fn record(&self, number: usize) -> anyhow::Result<Record<'_>> {
        let start = self.starts[number];
        parse(&self.buffer[start as usize..], self.position + u64::from(start))
    }
}

impl CommitLog {
    /// # Safety
    ///
    /// Nothing may change the files while this is in use.
    pub unsafe fn open(folder: &Path) -> anyhow::Result<Self> {
        let files = super::numbered(folder)?.into_iter().map(|(base, path)| {
            // SAFETY: the caller has promised that the file does not change.
            let map = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
            let map = map.with_context(|| format!("cannot read {}", path.display()))?;
            Ok((base, (path, map)))
        });
        Ok(Self { files: files.collect::<anyhow::Result<_>>()? })
    }

    pub fn start(&self) -> u64 {
        self.files.keys().next().copied().unwrap_or(0)
    }

    pub fn is_empty(&self) -> bool {
        self.record_at(self.start()).is_err()
    }

    /// The file that holds a position, and where in it that is.
    fn locate(&self, position: u64) -> anyhow::Result<(&Path, &Mmap, usize)> {
        let found = self
            .files
            .range(..=position)
            .next_back()
            .map(|(base, (path, map))| (&**path, map, (position - base) as usize));
        found
            .filter(|(_, map, at)| *at < map.len())
            .with_context(|| format!("no file of Java's commit log has position {position}"))
    }

    pub fn record_at(&self, position: u64) -> anyhow::Result<Record<'_>> {
        self.locate(position).and_then(|(_, map, at)| parse(&map[at..], position))
    }

    pub fn walk(&self, end: u64) -> Walk<'_> {
        Walk { log: self, position: self.start(), end, pieces: Vec::new() }
    }
}

impl Walk<'_> {
    /// It reads past the page cache, which is several times as fast, and leaves that to its other users.
    pub fn next_piece(&mut self) -> anyhow::Result<Option<Arc<Piece>>> {
        if self.position >= self.end {
            return Ok(None);
        }
        let mut shared = match self.pieces.iter_mut().position(|piece| Arc::get_mut(piece).is_some()) {
            Some(free) => self.pieces.swap_remove(free),
            None => {
                Arc::new(Piece { buffer: MmapMut::map_anon(PIECE_BYTES)?, position: 0, starts: Vec::new() })
            }
        };
        let piece = Arc::get_mut(&mut shared).expect("nobody else has it");
        let (path, map, at) = self.log.locate(self.position)?;
        let first = at % PAGE_BYTES as usize;
        let file = File::options()
            .read(true)
            .custom_flags(OFlags::DIRECT.bits() as i32)
            .open(path)
            .or_else(|_| File::open(path));
        let len = file.and_then(|file| file.read_at(&mut piece.buffer, (at - first) as u64));
        let bytes = &piece.buffer[..len.with_context(|| format!("cannot read {}", path.display()))?];

        let (file_end, mut start) = (self.position + (map.len() - at) as u64, first);
        piece.position = self.position - first as u64;
        piece.starts.clear();
        while self.position < self.end {
            let mut head = Reader::new(bytes.get(start..).unwrap_or_default());
            match (head.u32().map(|len| len as usize), head.u32()) {
                (_, Ok(END_OF_FILE)) => {
                    self.position = file_end;
                    break;
                }
                (Ok(0), Ok(_)) => {
                    bail!("{} is damaged: no record starts at position {}", path.display(), self.position)
                }
                (Ok(len), Ok(_)) if start + len <= bytes.len() => {
                    piece.starts.push(start as u32);
                    (start, self.position) = (start + len, self.position + len as u64);
                }
                _ => {
                    ensure!(
                        start > first,
                        "the message at position {} is damaged, or larger than hypergol can store",
                        self.position
                    );
                    break;
                }
            }
        }
        self.pieces.push(Arc::clone(&shared));
        Ok(Some(shared))
    }
}
