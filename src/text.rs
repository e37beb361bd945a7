//! Showing things to people.

use std::time::{Duration, SystemTime};

use hypergol_remoting::headers::perm;
use hypergol_shards::uring::wall_ms;

/// Past it the formatter has no year to give.
const LAST_MS: i64 = 253_402_300_799_999;

/// In UTC, or `-` for none.
pub fn time(ms: i64) -> String {
    if !(1..=LAST_MS).contains(&ms) {
        return "-".into();
    }
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_millis(ms as u64)).to_string()
}

/// Reads a time in UTC, such as `2027-01-04T16:00:00Z`, or how long ago it was, such as `15m`.
pub fn parse_time(text: &str) -> Result<i64, String> {
    let since_epoch = humantime::parse_rfc3339_weak(text.trim())
        .ok()
        .and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    let ago = humantime::parse_duration(text).ok().and_then(|ago| i64::try_from(ago.as_millis()).ok());
    let time_ms =
        since_epoch.map(|since| since.as_millis() as i64).or(ago.map(|ago| (wall_ms() - ago).max(0)));
    time_ms.ok_or_else(|| {
        format!("{text:?} is neither a time in UTC, such as 2027-01-04T16:00:00Z, nor an age, such as 15m")
    })
}

/// Reads `start`, `end` or a time. As in a request to reset offsets, a negative time is the end.
pub fn parse_destination(text: &str) -> Result<i64, String> {
    match text {
        "start" => Ok(0),
        "end" => Ok(-1),
        time => parse_time(time),
    }
}

/// In its two largest units.
pub fn span(ms: i64) -> String {
    let whole = humantime::format_duration(Duration::from_secs(ms.max(0) as u64 / 1000)).to_string();
    whole.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

pub fn permission(bits: u8) -> &'static str {
    match (bits & perm::READ != 0, bits & perm::WRITE != 0) {
        (true, true) => "read-write",
        (true, false) => "read-only",
        (false, true) => "write-only",
        (false, false) => "none",
    }
}

/// Somebody else's text, with no control character to reach a terminal.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        if character.is_control() { text.extend(character.escape_default()) } else { text.push(character) }
    }
    text
}

/// The line, counted from 1, of the byte at `at`.
pub fn line_at(text: &str, at: usize) -> usize {
    1 + text.bytes().take(at).filter(|&byte| byte == b'\n').count()
}
