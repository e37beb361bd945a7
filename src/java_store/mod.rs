//! Reading the store of a stopped Java broker, 4.9 or 5.x. Every file is opened for reading only.

mod commit_log;
mod consume_queue;
mod pending;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use hypergol_remoting::admin::{GroupTable, TopicConfig, TopicTable};
use hypergol_remoting::bodies::GroupConfig;
use hypergol_remoting::lenient;
use hypergol_remoting::reader::Reader;
use rustix::fs::{FlockOperation, fcntl_lock};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use self::commit_log::CommitLog;
pub use self::commit_log::Piece;
pub use self::consume_queue::ConsumeQueue;
pub use self::pending::Pending;

const TOPICS: &str = "config/topics.json";

pub fn is_at(path: &Path) -> bool {
    path.join("commitlog").is_dir() || path.join(TOPICS).is_file()
}

#[derive(Debug, Default)]
pub struct JavaStore {
    pub log: CommitLog,
    pub topics: BTreeMap<String, TopicConfig>,
    pub groups: BTreeMap<String, GroupConfig>,
    /// By topic and group, and then by queue.
    pub offsets: BTreeMap<(String, String), BTreeMap<u16, i64>>,
    /// By topic and queue. Those of Java's own topics are here too.
    pub queues: BTreeMap<String, BTreeMap<u16, ConsumeQueue>>,
    /// By level, the offset of the next message to deliver.
    delay_offsets: BTreeMap<u32, u64>,
    /// The timer wheel has fired what was due before this time, of what lies before this offset.
    timers_done: (i64, u64),
    /// While we hold it, Java does not start.
    _lock: Option<File>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Offsets<K: Ord, V> {
    offset_table: BTreeMap<K, V>,
}

impl JavaStore {
    pub fn open(root: &Path, log_folder: &Path) -> anyhow::Result<Self> {
        let shown = root.display();
        ensure!(
            root.join(TOPICS).is_file(),
            "{shown} has no {TOPICS}; name the broker's storePathRootDir. Settings kept in RocksDB cannot be read"
        );
        let lock = File::open(root.join("lock")).ok();
        let is_running = lock
            .as_ref()
            .is_some_and(|lock| fcntl_lock(lock, FlockOperation::NonBlockingLockShared).is_err());
        ensure!(!is_running, "a Java broker is running on {shown}; stop it first");
        ensure!(
            !root.join("abort").exists(),
            "the Java broker of {shown} did not stop cleanly; start it, so that it recovers, and stop it with mqshutdown or SIGTERM"
        );
        ensure!(
            entries_of(&root.join("batchconsumequeue"))?.is_empty(),
            "{shown} has topics of queue.type BatchCQ, which cannot be imported"
        );

        ensure!(
            log_folder.is_dir(),
            "there is no {}; give --commit-log. A DLedger log cannot be read",
            log_folder.display()
        );
        // SAFETY: only Java changes these files, and it cannot start while we hold its lock.
        let log = unsafe { CommitLog::open(log_folder) }?;
        let queues = consume_queue::all(&root.join("consumequeue"), log.start())?;
        ensure!(
            !queues.is_empty() || log.is_empty(),
            "{shown} has no consume queues in files. Those in RocksDB cannot be read"
        );

        let offsets: Option<Offsets<String, _>> = read_json(root, "config/consumerOffset.json")?;
        let offsets = offsets.into_iter().flat_map(|file| file.offset_table).filter_map(|(key, queues)| {
            key.split_once('@').map(|(topic, group)| ((topic.to_owned(), group.to_owned()), queues))
        });
        let timer_checkpoint = fs::read(root.join("config/timercheck")).unwrap_or_default();
        let mut fields = Reader::new(&timer_checkpoint);
        let (read_ms, _, queue_offset) = (fields.i64(), fields.i64(), fields.u64());
        Ok(Self {
            topics: read_json::<TopicTable>(root, TOPICS)?
                .map(|file| file.topic_config_table)
                .unwrap_or_default(),
            groups: read_json::<GroupTable>(root, "config/subscriptionGroup.json")?
                .map(|file| file.subscription_group_table)
                .unwrap_or_default(),
            offsets: offsets.collect(),
            queues,
            log,
            delay_offsets: read_json::<Offsets<_, _>>(root, "config/delayOffset.json")?
                .map(|file| file.offset_table)
                .unwrap_or_default(),
            timers_done: (read_ms.unwrap_or(0), queue_offset.unwrap_or(0)),
            _lock: lock,
        })
    }

    /// Where the last message of any queue ends. What follows may be left over from before a crash.
    pub fn log_end(&self) -> u64 {
        self.queues.values().flat_map(BTreeMap::values).map(|queue| queue.positions.end).max().unwrap_or(0)
    }
}

/// `None` if Java has not written it yet.
fn read_json<T: DeserializeOwned>(root: &Path, name: &str) -> anyhow::Result<Option<T>> {
    let read = || match fs::read(root.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => anyhow::Ok(None),
        bytes => Ok(Some(lenient::from_slice(&bytes?)?)),
    };
    read().with_context(|| format!("cannot read {}", root.join(name).display()))
}

/// What a folder holds, if it exists.
fn entries_of(folder: &Path) -> anyhow::Result<BTreeMap<String, PathBuf>> {
    let list = || match folder.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(BTreeMap::new()),
        entries => entries?
            .map(|entry| entry.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())))
            .collect(),
    };
    list().with_context(|| format!("cannot list {}", folder.display()))
}

/// Those whose names are numbers, in order.
fn numbered<N: Ord + std::str::FromStr>(folder: &Path) -> anyhow::Result<BTreeMap<N, PathBuf>> {
    Ok(entries_of(folder)?.into_iter().filter_map(|(name, path)| Some((name.parse().ok()?, path))).collect())
}
