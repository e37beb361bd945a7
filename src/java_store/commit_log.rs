//! Java's commit log: records back to back, in files that are named after the position of their first byte.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use hypergol_remoting::reader::Reader;
use hypergol_remoting::record::Record;
use memmap2::{Advice, Mmap};

/// It marks the rest of a file as unused.
const END_OF_FILE: u32 = 0xCBD4_3194;

#[derive(Debug, Default)]
pub struct CommitLog {
    folder: PathBuf,
    files: Vec<(u64, Mmap)>,
}

impl CommitLog {
    /// # Safety
    ///
    /// Nothing may change the files while this is in use.
    pub unsafe fn map(folder: &Path) -> anyhow::Result<Self> {
        let files = super::numbered(folder)?.into_iter().map(|(base, path)| {
            // SAFETY: the caller has promised that the file does not change.
            let map = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
            let map = map.and_then(|map| map.advise(Advice::Sequential).map(|()| map));
            Ok((base, map.with_context(|| format!("cannot read {}", path.display()))?))
        });
        Ok(Self { folder: folder.to_owned(), files: files.collect::<anyhow::Result<_>>()? })
    }

    pub fn start(&self) -> u64 {
        self.files.first().map_or(0, |&(base, _)| base)
    }

    pub fn is_empty(&self) -> bool {
        self.files.first().is_none_or(|(_, bytes)| bytes.starts_with(&[0; 4]))
    }

    /// Each record before `end`, in order. Its `log_offset` is its position.
    pub fn walk<'a>(
        &'a self,
        end: u64,
        mut visit: impl FnMut(Record<'a>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut position = self.start();
        for (base, bytes) in &self.files {
            if position != *base {
                break;
            }
            while position < end {
                let rest = &bytes[(position - base) as usize..];
                let mut head = Reader::new(rest);
                let (Ok(len), Ok(magic)) = (head.u32(), head.u32()) else { break };
                if magic == END_OF_FILE {
                    position += rest.len() as u64;
                    break;
                }
                match rest.get(..len as usize).map(Record::parse) {
                    Some(Ok(record)) if record.log_offset == position => visit(record)?,
                    _ => {
                        bail!("{} is damaged: no record starts at position {position}", self.folder.display())
                    }
                }
                position += u64::from(len);
            }
        }
        if position < end {
            bail!(
                "{} ends at position {position}, and the consume queues go on to {end}",
                self.folder.display()
            );
        }
        Ok(())
    }
}
