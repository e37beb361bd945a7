//! Java's consume queues: for each offset 20 bytes, in files that are named after where their first byte lies.
//!
//! They know what the log does not: where a queue ends whose messages have expired, and which records are of
//! an earlier topic of the same name.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use hypergol_remoting::reader::Reader;

use super::{entries_of, numbered};

const ENTRY_BYTES: u64 = 20;
/// The length in the entries before the first, when a queue starts inside a file.
const FILLER: u32 = i32::MAX as u32;

#[derive(Debug, Clone, Default)]
pub struct ConsumeQueue {
    /// Of the messages that the log still has.
    pub offsets: Range<u64>,
    /// From the first of those to the end of the last.
    pub positions: Range<u64>,
    files: BTreeMap<u64, PathBuf>,
}

pub struct Entry {
    position: u64,
    len: u32,
    /// The tag's hash, or when a delayed message falls due.
    pub code: i64,
}

pub(super) fn all(
    folder: &Path,
    log_start: u64,
) -> anyhow::Result<BTreeMap<String, BTreeMap<u16, ConsumeQueue>>> {
    let of_topic = |folder: &Path| {
        let queues = numbered(folder)?.into_iter().map(|(id, folder)| {
            let queue = ConsumeQueue::open(numbered(&folder)?, log_start);
            Ok((id, queue.with_context(|| format!("cannot read {}", folder.display()))?))
        });
        queues.collect::<anyhow::Result<_>>()
    };
    entries_of(folder)?
        .into_iter()
        .filter(|(_, path)| path.is_dir())
        .map(|(topic, folder)| Ok((topic, of_topic(&folder)?)))
        .collect()
}

impl ConsumeQueue {
    fn open(files: BTreeMap<u64, PathBuf>, log_start: u64) -> io::Result<Self> {
        let mut queue = Self { files, ..Self::default() };
        let (Some((&first, _)), Some((&last, path))) =
            (queue.files.first_key_value(), queue.files.last_key_value())
        else {
            return Ok(queue);
        };
        let all = first / ENTRY_BYTES..(last + path.metadata()?.len()) / ENTRY_BYTES;
        let end = queue.first_where(all.clone(), |entry| entry.len == 0)?;
        let start =
            queue.first_where(all.start..end, |entry| entry.len != FILLER && entry.position >= log_start)?;
        queue.offsets = start..end;
        if start < end {
            let last = queue.entry(end - 1)?;
            queue.positions = queue.entry(start)?.position..last.position + u64::from(last.len);
        }
        Ok(queue)
    }

    fn first_where(&self, mut offsets: Range<u64>, holds: impl Fn(&Entry) -> bool) -> io::Result<u64> {
        while !offsets.is_empty() {
            let middle = offsets.start.midpoint(offsets.end);
            if holds(&self.entry(middle)?) { offsets.end = middle } else { offsets.start = middle + 1 }
        }
        Ok(offsets.start)
    }

    pub fn entry(&self, offset: u64) -> io::Result<Entry> {
        let (at, mut bytes) = (offset * ENTRY_BYTES, [0; ENTRY_BYTES as usize]);
        let (base, path) = self.files.range(..=at).next_back().ok_or(io::ErrorKind::NotFound)?;
        File::open(path)?.read_exact_at(&mut bytes, at - base)?;
        let mut reader = Reader::new(&bytes);
        let entry = (|| Ok(Entry { position: reader.u64()?, len: reader.u32()?, code: reader.i64()? }))();
        entry.map_err(|error: hypergol_remoting::reader::Truncated| io::Error::other(error))
    }
}
