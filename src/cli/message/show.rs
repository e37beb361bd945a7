//! Printing a message. Its text is somebody else's, so control characters never reach the terminal.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::Read;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use hypergol_bench::OutputFormat;
use hypergol_remoting::properties;
use hypergol_remoting::record::{Record, sys_flag};

/// A small compressed body can stand for a huge one.
const MAX_INFLATED_BYTES: u64 = 64 << 20;

pub fn heading() -> String {
    format!("{:<24}  {:>5}  {:>9}  {:<10}  BODY", "STORED", "QUEUE", "OFFSET", "TAG")
}

pub fn line(record: &Record<'_>, format: OutputFormat) -> String {
    // A body that does not inflate is shown as it is stored.
    let body = inflate(record).map_or(Cow::Borrowed(record.body), Cow::Owned);
    let stored = humantime::format_rfc3339_millis(
        SystemTime::UNIX_EPOCH + Duration::from_millis(record.store_ms.max(0) as u64),
    );
    let (queue, offset, text) = (record.queue_id, record.queue_offset, String::from_utf8_lossy);
    match format {
        OutputFormat::Table => {
            let tag = printable(properties::get(record.properties, properties::TAGS).unwrap_or(b"-"));
            format!("{stored}  {queue:>5}  {offset:>9}  {tag:<10}  {}", printable(&body))
        }
        OutputFormat::Json => {
            let properties: BTreeMap<_, _> =
                properties::iter(record.properties).map(|(name, value)| (text(name), text(value))).collect();
            let (body_key, body) = match str::from_utf8(&body) {
                Ok(body) => ("body", body.to_owned()),
                Err(_) => ("body_hex", const_hex::encode(&body)),
            };
            serde_json::json!({
                "topic": text(record.topic), "queue": queue, "offset": offset, "offset_id": record.offset_id(),
                "stored": stored.to_string(), "properties": properties, body_key: body,
            })
            .to_string()
        }
    }
}

fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        if character.is_control() { text.extend(character.escape_default()) } else { text.push(character) }
    }
    text
}

fn inflate(record: &Record<'_>) -> anyhow::Result<Vec<u8>> {
    let flags = Some(record.origin.sys_flag)
        .filter(|flags| flags & sys_flag::COMPRESSED != 0)
        .context("not compressed")?;
    let decoder: Box<dyn Read> = match flags & sys_flag::CODEC_MASK {
        sys_flag::CODEC_LZ4 => Box::new(lz4_flex::frame::FrameDecoder::new(record.body)),
        sys_flag::CODEC_ZSTD => Box::new(ruzstd::decoding::StreamingDecoder::new(record.body)?),
        _ => Box::new(flate2::read::ZlibDecoder::new(record.body)),
    };
    let mut body = Vec::new();
    let len = decoder.take(MAX_INFLATED_BYTES).read_to_end(&mut body)?;
    anyhow::ensure!((len as u64) < MAX_INFLATED_BYTES, "too large");
    Ok(body)
}
