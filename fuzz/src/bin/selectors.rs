//! SQL92 selectors. The input is a selector, a zero byte, and the properties to match.
#![no_main]

use hypergol_shards::filter::Selector;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (source, properties) = data.split_at(data.iter().position(|&byte| byte == 0).unwrap_or(data.len()));
    if let Some(selector) = str::from_utf8(source).ok().and_then(|source| Selector::parse(source).ok()) {
        selector.matches(properties.get(1..).unwrap_or_default());
    }
});
