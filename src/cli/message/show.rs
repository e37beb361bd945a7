//! Printing a message. Its text is somebody else's, so control characters never reach the terminal.

use std::borrow::Cow;
use std::collections::BTreeMap;

use hypergol_bench::OutputFormat;
use hypergol_remoting::properties;
use hypergol_remoting::record::Record;

use crate::records;
use crate::text::{printable, time};

const MAX_INFLATED_BYTES: u64 = 64 << 20;

pub fn heading() -> String {
    format!("{:<24}  {:>5}  {:>9}  {:<10}  BODY", "STORED", "QUEUE", "OFFSET", "TAG")
}

pub fn line(record: &Record<'_>, format: OutputFormat) -> String {
    let (body, stored) = (whole_body(record), time(record.store_ms));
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
                "stored": stored, "properties": properties, body_key: body,
            })
            .to_string()
        }
    }
}

/// As it is stored, if only a part of it would inflate within the limit.
fn whole_body<'a>(record: &Record<'a>) -> Cow<'a, [u8]> {
    let body = records::body(record, MAX_INFLATED_BYTES);
    if (body.len() as u64) < MAX_INFLATED_BYTES { body } else { Cow::Borrowed(record.body) }
}
