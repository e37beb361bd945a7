//! What a disk can do with no broker in the way.

use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Instant;

use memmap2::MmapMut;
use rustix::fs::{FallocateFlags, OFlags};
use serde::{Deserialize, Serialize};

const PAGE_BYTES: usize = 4096;
const STEP_BYTES: usize = 2 << 20;
const SMALL_WRITES: usize = 2000;

/// All with direct I/O, one request at a time.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct DiskSpeed {
    /// A durable overwrite of 4 KiB.
    pub write_p50_us: f64,
    pub write_p99_us: f64,
    /// Durable writes of 2 MiB into allocated space.
    pub write_mb_per_second: f64,
    pub read_mb_per_second: f64,
}

impl DiskSpeed {
    /// Writes and reads a file of `len` bytes in `folder`, and removes it.
    pub fn measure(folder: &Path, len: usize) -> io::Result<Self> {
        let (named, steps) = (tempfile::NamedTempFile::new_in(folder)?, len.div_ceil(STEP_BYTES));
        let (len, flags) = (steps * STEP_BYTES, OFlags::DIRECT | OFlags::DSYNC);
        let file =
            OpenOptions::new().read(true).write(true).custom_flags(flags.bits() as i32).open(&named)?;
        rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64)?;
        let mut buffer = MmapMut::map_anon(STEP_BYTES)?;
        // Some devices compress.
        fastrand::fill(&mut buffer);
        let mb_per_second = |step: &mut dyn FnMut(u64) -> io::Result<()>| {
            let start = Instant::now();
            (0..len as u64).step_by(STEP_BYTES).try_for_each(step)?;
            io::Result::Ok(len as f64 / 1e6 / start.elapsed().as_secs_f64())
        };
        let write_mb_per_second = mb_per_second(&mut |at| file.write_all_at(&buffer, at))?;
        let read_mb_per_second = mb_per_second(&mut |at| file.read_exact_at(&mut buffer, at))?;
        let times = (0..SMALL_WRITES).map(|number| {
            let start = Instant::now();
            file.write_all_at(&buffer[..PAGE_BYTES], (number * PAGE_BYTES % len) as u64)?;
            Ok(start.elapsed())
        });
        let [write_p50_us, write_p99_us] =
            crate::quantiles_us(times.collect::<io::Result<_>>()?, [0.5, 0.99]);
        Ok(Self { write_p50_us, write_p99_us, write_mb_per_second, read_mb_per_second })
    }
}
