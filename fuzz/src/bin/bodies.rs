//! JSON bodies, strict and lenient.
#![no_main]

use hypergol_remoting::bodies::{ClusterInfo, GroupConfig, Heartbeat, LockRequest};
use hypergol_remoting::lenient::from_slice;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let _ = (from_slice::<ClusterInfo>(data), from_slice::<Heartbeat>(data));
    let _ = (from_slice::<GroupConfig>(data), from_slice::<LockRequest>(data));
});
