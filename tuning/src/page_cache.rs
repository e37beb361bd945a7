//! Making a program's files cold, without touching anybody else's.

use std::os::fd::AsRawFd;
use std::path::Path;
use std::{fs, io};

use rustix::fs::Advice;
use rustix::process::{Pid, PidfdFlags};
use walkdir::WalkDir;

/// Drops the files under `folder` from the page cache, but for the pages that some process has mapped.
pub fn evict(folder: &Path) -> io::Result<()> {
    rustix::fs::syncfs(fs::File::open(folder)?)?;
    // Files may come and go meanwhile.
    let entries = WalkDir::new(folder).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    for file in entries.filter_map(|entry| fs::File::open(entry.path()).ok()) {
        rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?;
    }
    Ok(())
}

/// Has a process let go of the pages that it has mapped from under `folder`. It needs `CAP_SYS_NICE`.
pub fn unmap(pid: Pid, folder: &Path) -> io::Result<()> {
    let (process, folder) = (rustix::process::pidfd_open(pid, PidfdFlags::empty())?, folder.canonicalize()?);
    let maps = fs::read_to_string(format!("/proc/{}/maps", pid.as_raw_nonzero()))?;
    let ranges = maps.lines().filter_map(|line| {
        Path::new(&line[line.find('/')?..]).strip_prefix(&folder).ok()?;
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    });
    for range in ranges {
        let range = libc::iovec { iov_base: range.start as *mut libc::c_void, iov_len: range.len() };
        // SAFETY: the kernel only reads `range`, whose addresses are the other process's.
        let outcome = unsafe {
            libc::syscall(
                libc::SYS_process_madvise,
                process.as_raw_fd(),
                &raw const range,
                1usize,
                libc::MADV_PAGEOUT,
                0,
            )
        };
        let error = io::Error::last_os_error();
        // ENOMEM says that the mapping has gone since.
        if outcome < 0 && error.raw_os_error() != Some(libc::ENOMEM) {
            return Err(error);
        }
    }
    Ok(())
}
