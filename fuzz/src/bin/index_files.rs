//! Edits of a shard's index files.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    hypergol_shards::sim::damage::tamper_and_read(".index", data);
});
