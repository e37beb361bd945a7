//! What a backup's folder holds. Files only grow, and the manifest is replaced last, so the backup before stays
//! whole until the next one is.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

const NAME: &str = "backup.json";
const FORMAT_VERSION: u32 = 1;
const COPY_SUFFIX: &str = ".saved";

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    /// The data folder.
    pub source: PathBuf,
    pub time_ms: i64,
    pub logs: Vec<String>,
    pub segments: Vec<Saved>,
}

/// The first `len` bytes of a segment. Its copy may be longer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Saved {
    pub log: String,
    pub name: String,
    pub salt: u64,
    pub len: u64,
    pub crc: u32,
}

impl Saved {
    pub fn copy_name(&self) -> String {
        format!("{}.{}.{:016x}{COPY_SUFFIX}", self.log, self.name, self.salt)
    }
}

impl Manifest {
    pub fn new(source: PathBuf, time_ms: i64, logs: Vec<String>, segments: Vec<Saved>) -> Self {
        Self { format: FORMAT_VERSION, source, time_ms, logs, segments }
    }

    pub fn read(folder: &Path) -> anyhow::Result<Option<Self>> {
        let read = || {
            let value: serde_json::Value = match fs::read(folder.join(NAME)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                bytes => serde_json::from_slice(&bytes?)?,
            };
            let format = &value["format"];
            ensure!(
                *format == FORMAT_VERSION,
                "it has format version {format}, and this release reads {FORMAT_VERSION}; upgrade hypergol"
            );
            let manifest: Self = serde_json::from_value(value)?;
            let is_plain =
                |name: &String| Path::new(name).file_name().is_some_and(|file| file == name.as_str());
            let stays_inside = manifest
                .segments
                .iter()
                .flat_map(|saved| [&saved.log, &saved.name])
                .chain(&manifest.logs)
                .all(is_plain);
            ensure!(stays_inside, "it names a file outside its folder");
            Ok(Some(manifest))
        };
        read().with_context(|| format!("cannot read {}", folder.join(NAME).display()))
    }

    /// Then removes the copies that it does not name.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        let (unfinished, sync_folder) =
            (folder.join(NAME).with_extension("new"), || File::open(folder)?.sync_all());
        let mut file = super::private_file().truncate(true).open(&unfinished)?;
        file.write_all(&serde_json::to_vec_pretty(self)?)?;
        file.sync_all()?;
        sync_folder()?;
        fs::rename(unfinished, folder.join(NAME))?;
        sync_folder()?;

        let wanted: std::collections::HashSet<String> = self.segments.iter().map(Saved::copy_name).collect();
        for entry in folder.read_dir()? {
            let entry = entry?;
            if entry
                .file_name()
                .to_str()
                .is_some_and(|name| name.ends_with(COPY_SUFFIX) && !wanted.contains(name))
            {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}

/// Keeps a backup and a restore, or two backups, from meeting in one folder.
pub fn lock(folder: &Path) -> anyhow::Result<File> {
    let handle = File::open(folder).with_context(|| format!("cannot open {}", folder.display()))?;
    // A file system without locks, such as some mounts of object stores, is no reason to go without a backup.
    ensure!(
        !matches!(handle.try_lock(), Err(fs::TryLockError::WouldBlock)),
        "another hypergol is using {}",
        folder.display()
    );
    Ok(handle)
}
