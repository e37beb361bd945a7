//! A read-only folder of mapped files. Page faults would stall a core, so only offline tools use it.

use std::io;
use std::path::PathBuf;

use bytes::Bytes;

use crate::host::{Access, Disk, File, IoBuffer, PAGE_BYTES};

#[derive(Debug)]
pub struct MappedFolder(PathBuf);

impl MappedFolder {
    /// # Safety
    ///
    /// Nothing may change the folder's files while it is in use. Holding the data folder's lock sees to that.
    pub unsafe fn new(path: PathBuf) -> Self {
        Self(path)
    }
}

fn read_only<T>() -> io::Result<T> {
    Err(io::ErrorKind::ReadOnlyFilesystem.into())
}

impl Disk for MappedFolder {
    type File = MappedFile;

    fn path(&self, name: &str) -> String {
        self.0.join(name).display().to_string()
    }

    fn salt(&self) -> u64 {
        unreachable!("only a new segment needs a salt")
    }

    async fn list(&self) -> io::Result<Vec<String>> {
        crate::uring::names_in(&self.0)
    }

    async fn open(&self, name: &str, access: Access) -> io::Result<MappedFile> {
        if access != Access::Read {
            return read_only();
        }
        let file = std::fs::File::open(self.0.join(name))?;
        // SAFETY: whoever made this folder has promised that its files do not change.
        Ok(MappedFile(Bytes::from_owner(unsafe { memmap2::Mmap::map(&file) }?)))
    }

    async fn rename(&self, _: &str, _: &str) -> io::Result<()> {
        read_only()
    }

    async fn remove(&self, _: &str) -> io::Result<()> {
        read_only()
    }

    async fn sync(&self) -> io::Result<()> {
        read_only()
    }
}

#[derive(Debug)]
pub struct MappedFile(Bytes);

impl File for MappedFile {
    fn alignment(&self) -> u64 {
        PAGE_BYTES
    }

    async fn size(&self) -> io::Result<u64> {
        Ok(self.0.len() as u64)
    }

    async fn allocate(&self, _: u64) -> io::Result<()> {
        read_only()
    }

    async fn truncate(&self, _: u64) -> io::Result<()> {
        read_only()
    }

    async fn read(&self, at: u64, len: usize) -> io::Result<Bytes> {
        Ok(self.0.slice(self.0.len().min(at as usize)..self.0.len().min(at as usize + len)))
    }

    async fn write(&self, _: u64, _: IoBuffer) -> io::Result<Bytes> {
        read_only()
    }

    async fn sync(&self) -> io::Result<()> {
        read_only()
    }
}
