//! Ctrl-C becomes an error, so that a run still deletes its topics and stops its brokers.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::ensure;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// The longest that any wait goes without looking.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

static IS_INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// A second signal ends the process at once.
pub fn catch() -> io::Result<()> {
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, Arc::clone(&IS_INTERRUPTED))?;
        flag::register(signal, Arc::clone(&IS_INTERRUPTED))?;
    }
    Ok(())
}

#[inline]
pub fn check() -> anyhow::Result<()> {
    ensure!(!IS_INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

pub fn sleep(duration: Duration) -> anyhow::Result<()> {
    let end = Instant::now() + duration;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        std::thread::sleep(left.min(POLL_INTERVAL));
        check()?;
    }
    Ok(())
}
