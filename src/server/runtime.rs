//! Starting glommio executors.

use std::time::Duration;

use anyhow::Context;
use glommio::{LocalExecutor, LocalExecutorBuilder, Placement};

/// glommio's own buffer pool is locked into memory. We bring our own buffers, so it gets the minimum.
const POOL_BYTES: usize = 64 << 10;
const RING_DEPTH: usize = 256;

const REFUSED: &str = "cannot start io_uring, which needs Linux 5.11 or later. In Docker, pass a seccomp profile \
    that allows the io_uring calls, or --security-opt seccomp=unconfined. On a host, set the sysctl \
    kernel.io_uring_disabled to 0, and `ulimit -l` to 8192 or more";

/// An executor on the calling thread, which it pins to `cpu` if that is given.
pub fn executor(cpu: Option<usize>, spin: Duration) -> anyhow::Result<LocalExecutor> {
    let builder =
        LocalExecutorBuilder::new(cpu.map_or(Placement::Unbound, Placement::Fixed)).spin_before_park(spin);
    builder.io_memory(POOL_BYTES).ring_depth(RING_DEPTH).make().map_err(std::io::Error::from).context(REFUSED)
}
