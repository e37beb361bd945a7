//! What a process on this machine has used, from `/proc`.

use std::fs;
use std::time::Duration;

use anyhow::Context;

/// User and system time of all its threads, io_uring's workers included.
pub fn cpu_time(pid: u32) -> anyhow::Result<Duration> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))
        .with_context(|| format!("there is no process {pid}"))?;
    // The name comes second and may hold spaces. After it, utime and stime are the 12th and 13th fields.
    let fields = stat.rsplit_once(')').context("unexpected /proc format")?.1.split_whitespace();
    let ticks = fields.skip(11).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    Ok(Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64))
}

pub fn resident_bytes(pid: u32) -> anyhow::Result<u64> {
    let statm = fs::read_to_string(format!("/proc/{pid}/statm"))?;
    let pages: u64 = statm.split_whitespace().nth(1).context("unexpected /proc format")?.parse()?;
    Ok(pages * rustix::param::page_size() as u64)
}

/// What it has read from disks, not counting what the page cache had.
pub fn disk_read_bytes(pid: u32) -> anyhow::Result<u64> {
    let io = fs::read_to_string(format!("/proc/{pid}/io"))?;
    Ok(io
        .lines()
        .find_map(|line| line.strip_prefix("read_bytes: "))
        .context("unexpected /proc format")?
        .parse()?)
}

pub(crate) fn own_thread_cpu_time() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
