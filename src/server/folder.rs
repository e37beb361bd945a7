//! The data folder: its lock, and where each log lives in it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use hypergol_shards::ShardId;
use hypergol_shards::uring::{self, Folder};

use crate::java_store;

pub const CATALOG: &str = "catalog";
/// It is there while an import or a restore writes the folder.
const UNFINISHED: &str = "unfinished";

#[derive(Debug)]
pub struct DataFolder {
    path: PathBuf,
    /// It holds the lock, which the kernel releases however the process ends.
    handle: File,
}

impl DataFolder {
    pub fn lock(path: &Path) -> anyhow::Result<Self> {
        let folder = Self::lock_as_it_is(path)?;
        Self::check_is_finished(path).map(|()| folder)
    }

    pub fn check_is_finished(path: &Path) -> anyhow::Result<()> {
        ensure!(
            !path.join(UNFINISHED).exists(),
            "an import or a restore into {} did not finish; run it again",
            path.display()
        );
        Ok(())
    }

    /// For writing a whole new folder, which nothing else opens before [`Self::finish`].
    pub fn begin(path: &Path) -> anyhow::Result<Self> {
        let folder = Self::lock_as_it_is(path)?;
        let logs: Vec<PathBuf> = log_names(&folder.path).map(|name| folder.path.join(name)).collect();
        ensure!(
            logs.is_empty() || folder.path.join(UNFINISHED).exists(),
            "{} holds a broker's data already; give --data another folder",
            path.display()
        );
        logs.iter().try_for_each(fs::remove_dir_all)?;
        File::create(folder.path.join(UNFINISHED))?;
        folder.handle.sync_all()?;
        Ok(folder)
    }

    pub fn finish(&self) -> io::Result<()> {
        fs::remove_file(self.path.join(UNFINISHED))?;
        self.handle.sync_all()
    }

    fn lock_as_it_is(path: &Path) -> anyhow::Result<Self> {
        ensure!(
            !java_store::is_at(path),
            "{0} is the store of a Java broker; copy it into another folder with `hypergol store import {0} --data DIR`, \
             and serve that with --data or storePathRootDir",
            path.display()
        );
        let open = || {
            create_durably(path)?;
            io::Result::Ok((path.canonicalize()?, File::open(path)?))
        };
        let (path, lock) = open().with_context(|| unusable(path))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, handle: lock }),
            Err(TryLockError::WouldBlock) => {
                bail!("another hypergol is using {}; stop it, or give another --data", path.display())
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(|| unusable(&path)),
        }
    }

    pub fn exists(path: &Path) -> bool {
        path.join(CATALOG).is_dir()
    }

    pub fn catalog_path(&self) -> PathBuf {
        self.path.join(CATALOG)
    }

    pub fn shard_path(&self, id: ShardId) -> PathBuf {
        self.path.join(shard_name(id))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the folder is in memory, where nothing is durable.
    pub fn is_volatile(&self) -> bool {
        uring::free_memory_at(&self.path).is_some()
    }

    pub fn catalog(&self) -> anyhow::Result<Folder> {
        self.subfolder(self.catalog_path())
    }

    /// `is_known` says that the catalog has placed queues there, so an empty folder would hide a loss.
    pub fn shard(&self, id: ShardId, is_known: bool) -> anyhow::Result<Folder> {
        let path = self.shard_path(id);
        ensure!(
            !is_known || path.is_dir(),
            "{} is missing; restore it, or create it empty to give up its messages",
            path.display()
        );
        self.subfolder(path)
    }

    fn subfolder(&self, path: PathBuf) -> anyhow::Result<Folder> {
        create_durably(&path).with_context(|| unusable(&self.path))?;
        Ok(Folder::new(path))
    }
}

fn shard_name(id: ShardId) -> String {
    format!("shard-{:03}", id.0)
}

/// The folders of logs that a data folder has. The catalog's comes last.
pub fn log_names(path: &Path) -> impl Iterator<Item = String> {
    let names = (0..=u8::MAX).map(|id| shard_name(ShardId(id))).chain([CATALOG.to_owned()]);
    names.filter(|name| path.join(name).is_dir())
}

pub fn unusable(path: &Path) -> String {
    format!(
        "cannot use the data folder {}; give --data a folder that this user can write, on a file system \
         with direct I/O such as ext4 or XFS",
        path.display()
    )
}

/// Creates a folder and its parents, so that a power cut cannot take them back.
pub fn create_durably(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    create_durably(parent)?;
    fs::create_dir(&path)?;
    File::open(parent)?.sync_all()
}
