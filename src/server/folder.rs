//! The data folder: its lock, and where each log lives in it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use hypergol_shards::ShardId;
use hypergol_shards::uring::Folder;

const CATALOG: &str = "catalog";

#[derive(Debug)]
pub struct DataFolder {
    path: PathBuf,
    /// The kernel releases it however the process ends.
    _lock: File,
}

impl DataFolder {
    pub fn lock(path: &Path) -> anyhow::Result<Self> {
        let open = || {
            create_durably(path)?;
            io::Result::Ok((path.canonicalize()?, File::open(path)?))
        };
        let (path, lock) = open().with_context(|| unusable(path))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, _lock: lock }),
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
        self.path.join(format!("shard-{:03}", id.0))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the folder is in memory, where nothing is durable.
    pub fn is_volatile(&self) -> bool {
        const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
        rustix::fs::statfs(&self.path).is_ok_and(|found| found.f_type == TMPFS_MAGIC)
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

pub fn unusable(path: &Path) -> String {
    format!(
        "cannot use the data folder {}; give --data a folder that this user can write, on a file system \
         with direct I/O such as ext4 or XFS",
        path.display()
    )
}

/// Creates a folder and its parents, so that a power cut cannot take them back.
fn create_durably(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    create_durably(parent)?;
    fs::create_dir(&path)?;
    File::open(parent)?.sync_all()
}
