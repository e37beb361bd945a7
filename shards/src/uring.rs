//! The real disk and clock: direct I/O through the glommio executor of the calling core.

use std::cell::Cell;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use glommio::io::{DmaBuffer, DmaFile, OpenOptions};
use rustix::fs::OFlags;

use crate::detour::Detour;
use crate::host::{Access, Clock, Disk, File, Now, PAGE_BYTES};

/// Memory aligned for direct I/O. It starts with arbitrary contents, so fill every byte.
#[derive(Debug)]
pub struct IoBuffer(DmaBuffer);

// SAFETY: `DmaBuffer` is `!Send` because it may borrow from an executor's pool. Ours all come from
// `allocate_dma_buffer_global`, which makes a plain heap allocation that any thread may free.
unsafe impl Send for IoBuffer {}

impl IoBuffer {
    pub fn new(len: usize) -> Self {
        Self(glommio::allocate_dma_buffer_global(len))
    }

    pub fn zeroed(len: usize) -> Self {
        let mut buffer = Self::new(len);
        buffer.as_mut().fill(0);
        buffer
    }
}

impl AsRef<[u8]> for IoBuffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl AsMut<[u8]> for IoBuffer {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self.0.as_bytes_mut()
    }
}

#[derive(Debug)]
pub struct Folder(PathBuf);

impl Folder {
    /// `path` must exist.
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    /// Runs a call that has no io_uring form on the executor's helper thread.
    async fn blocking<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let path = self.0.clone();
        let named = |path: &Path, error: io::Error| {
            io::Error::new(error.kind(), format!("{}: {error}", path.display()))
        };
        glommio::executor().spawn_blocking(move || call(&path).map_err(|error| named(&path, error))).await
    }
}

/// How much more its file system holds, if that is in memory.
pub fn free_memory_at(path: &Path) -> Option<u64> {
    const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
    let found = rustix::fs::statfs(path).ok().filter(|found| found.f_type == TMPFS_MAGIC)?;
    // One without a size has no blocks.
    Some(if found.f_blocks == 0 { u64::MAX } else { found.f_bavail * found.f_bsize as u64 })
}

pub(crate) fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    folder.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

impl Disk for Folder {
    type File = DirectFile;

    fn path(&self, name: &str) -> String {
        self.0.join(name).display().to_string()
    }

    fn salt(&self) -> u64 {
        getrandom::u64().expect("every kernel with io_uring has getrandom")
    }

    async fn list(&self) -> io::Result<Vec<String>> {
        self.blocking(names_in).await
    }

    async fn open(&self, name: &str, access: Access) -> io::Result<DirectFile> {
        let writes = access != Access::Read;
        let open = async |flags: OFlags| {
            let mut options = OpenOptions::new();
            options.read(true).write(writes).create(writes).mode(0o600).custom_flags(flags.bits() as i32);
            options.dma_open(self.0.join(name)).await
        };
        let file = open(OFlags::empty()).await?;
        if !PAGE_BYTES.is_multiple_of(file.alignment()) {
            let cause =
                format!("{}: sectors larger than {PAGE_BYTES} bytes are not supported", self.path(name));
            return Err(io::Error::new(io::ErrorKind::Unsupported, cause));
        }
        let through = if access == Access::WriteThrough { Some(open(OFlags::DSYNC).await?) } else { None };
        Ok(DirectFile { file, through })
    }

    async fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let (from, to) = (from.to_owned(), to.to_owned());
        self.blocking(move |path| std::fs::rename(path.join(from), path.join(to))).await
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        let name = name.to_owned();
        self.blocking(move |path| std::fs::remove_file(path.join(name))).await
    }

    async fn sync(&self) -> io::Result<()> {
        self.blocking(|path| std::fs::File::open(path)?.sync_all()).await
    }
}

#[derive(Debug)]
pub struct DirectFile {
    file: DmaFile,
    /// The same with `O_DSYNC`, if each write must be durable.
    through: Option<DmaFile>,
}

thread_local! {
    /// It is the core's, so that it outlasts a segment.
    static DETOUR: Cell<Detour> = Cell::default();
}

async fn write_all(file: &DmaFile, at: u64, buffer: IoBuffer) -> io::Result<Bytes> {
    let shared = Rc::new(buffer.0);
    let written = file.write_rc_at(Rc::clone(&shared), at).await?;
    if written < shared.len() {
        let cause = format!("wrote {written} of {} bytes to {:?}", shared.len(), file.path());
        return Err(io::Error::new(io::ErrorKind::WriteZero, cause));
    }
    let buffer = Rc::into_inner(shared).expect("a finished write lets go of its buffer");
    Ok(Bytes::from_owner(IoBuffer(buffer)))
}

impl File for DirectFile {
    fn alignment(&self) -> u64 {
        self.file.alignment()
    }

    async fn size(&self) -> io::Result<u64> {
        Ok(self.file.file_size().await?)
    }

    async fn allocate(&self, len: u64) -> io::Result<()> {
        let path = self.file.path().map(|path| path.to_owned()).unwrap_or_default();
        // In memory, allocating means clearing each page, which would keep the writer for most of a second.
        match free_memory_at(&path) {
            Some(free) if free < len.saturating_sub(self.size().await?) => {
                Err(io::ErrorKind::StorageFull.into())
            }
            Some(_) => self.truncate(len).await,
            None => Ok(self.file.pre_allocate(len, false).await?),
        }
    }

    async fn truncate(&self, len: u64) -> io::Result<()> {
        Ok(self.file.truncate(len).await?)
    }

    async fn read(&self, at: u64, len: usize) -> io::Result<Bytes> {
        // The result may sit in the executor's pool, which other cores must not free into.
        Ok(Bytes::copy_from_slice(&self.file.read_at_aligned(at, len).await?))
    }

    async fn write(&self, at: u64, buffer: IoBuffer) -> io::Result<Bytes> {
        let Some(through) = &self.through else { return write_all(&self.file, at, buffer).await };
        let start = Instant::now();
        if DETOUR.get().is_taken(start) {
            let bytes = write_all(&self.file, at, buffer).await?;
            return self.sync().await.map(|()| bytes);
        }
        let bytes = write_all(through, at, buffer).await?;
        DETOUR.set(DETOUR.get().after_write(start, Instant::now()));
        Ok(bytes)
    }

    async fn sync(&self) -> io::Result<()> {
        Ok(self.file.fdatasync().await?)
    }
}

/// Since the Unix epoch.
pub fn wall_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}

#[derive(Debug, Clone, Copy)]
pub struct SystemClock {
    start: Instant,
}

impl Default for SystemClock {
    fn default() -> Self {
        Self { start: Instant::now() }
    }
}

impl Clock for SystemClock {
    fn now(&self) -> Now {
        Now { wall_ms: wall_ms(), steady: self.start.elapsed() }
    }

    async fn sleep_until(&self, steady: Duration) {
        glommio::timer::sleep(steady.saturating_sub(self.start.elapsed())).await;
    }
}
