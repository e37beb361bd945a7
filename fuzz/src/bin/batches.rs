//! Batch bodies, message records, properties and rows of state.
#![no_main]

use hypergol_remoting::{batch, properties, record};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for entry in batch::entries(data).flatten() {
        assert!(
            properties::iter(&properties::with(entry.properties, &[])).eq(properties::iter(entry.properties))
        );
    }
    for found in record::records(data).flatten() {
        assert!(found.encoded_len() <= data.len() + 1);
    }
    hypergol_shards::sim::damage::read_rows(data);
});
