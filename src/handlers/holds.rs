//! Which sends are held back, by a delay level, a timer or a transaction, and recalling a timer.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::{URL_SAFE, URL_SAFE_NO_PAD};
use bytes::BufMut;
use hypergol_remoting::fields::parse_integer;
use hypergol_remoting::headers::{Recall, RecallReply};
use hypergol_remoting::properties::{self, DELAY, TIMER_DELAY_MS, TIMER_DELAY_SEC, TIMER_DELIVER_MS};
use hypergol_shards::uring::wall_ms;
use hypergol_shards::{Handle, Outcome, Request, Sort, TopicId, Verdict};

use super::{Call, Handled};
use crate::access::Right;
use crate::core::Node;
use crate::records;
use crate::refusal::{Refusal, refuse, unexpected};
use crate::server::settings::{MAX_DELAY, Settings};

/// For what a check-back adds to a half: its topic, its queue and a count.
pub const CHECK_HEADROOM_BYTES: usize = 320;

/// The properties by which a producer asks for a hold.
#[derive(Debug, Default)]
pub struct Wishes<'a> {
    pub is_transactional: bool,
    has_producer_group: bool,
    immunity_seconds: Option<&'a [u8]>,
    level: Option<&'a [u8]>,
    /// In order of precedence: seconds from now, milliseconds from now, and a time.
    timer: [Option<&'a [u8]>; 3],
    /// A timer message that was delivered and is sent on keeps its properties, and is not held again.
    has_fired: bool,
}

#[derive(Debug, Clone, Copy)]
enum Reason {
    Level(usize),
    Timer,
    Transaction,
}

#[derive(Debug, Clone, Copy)]
pub struct Plan {
    reason: Reason,
    pub due_ms: i64,
}

/// The clock is read in whole milliseconds, rounded down, so one more keeps a message from being early.
fn from_now(delay: Duration) -> i64 {
    wall_ms() + delay.as_millis() as i64 + 1
}

fn number(name: &[u8], text: &[u8]) -> Result<i64, Refusal> {
    parse_integer(text).map_or_else(
        || refuse!(MESSAGE_ILLEGAL, "the property {} is not an integer", name.escape_ascii()),
        Ok,
    )
}

impl<'a> Wishes<'a> {
    #[inline]
    pub fn note(&mut self, name: &[u8], value: &'a [u8]) {
        match name {
            DELAY => self.level = Some(value),
            TIMER_DELAY_SEC => self.timer[0] = Some(value),
            TIMER_DELAY_MS => self.timer[1] = Some(value),
            TIMER_DELIVER_MS => self.timer[2] = Some(value),
            properties::TIMER_OUT_MS => self.has_fired = true,
            properties::TRAN_MSG => self.is_transactional = value.eq_ignore_ascii_case(b"true"),
            properties::PGROUP => self.has_producer_group = true,
            properties::CHECK_IMMUNITY_TIME_IN_SECONDS => self.immunity_seconds = Some(value),
            _ => {}
        }
    }

    fn has_timer(&self) -> bool {
        !self.has_fired && self.timer.iter().any(Option::is_some)
    }

    pub fn asks_for_hold(&self) -> bool {
        self.is_transactional
            || self.has_timer()
            || self.level.is_some_and(|level| parse_integer(level).is_none_or(|level: i64| level > 0))
    }

    /// `None` means that the message is delivered at once.
    #[inline]
    pub fn plan(&self, settings: &Settings, reconsume_times: i32) -> Result<Option<Plan>, Refusal> {
        if !self.asks_for_hold() {
            return Ok(None);
        }
        let level = self.level.map_or(Ok(0), |level| number(DELAY, level))?;
        // Clients before 4.6.1 leave TRAN_MSG on a committed message that they send back for a retry.
        if self.is_transactional && !(reconsume_times > 0 && level > 0) {
            return self.plan_transaction(settings, level).map(Some);
        }
        if level > 0 {
            return Ok(Some(Plan::at_level(settings, level)));
        }
        let now_ms = wall_ms();
        let due_ms = match self.timer {
            [Some(seconds), ..] => {
                number(TIMER_DELAY_SEC, seconds)?.saturating_mul(1000).saturating_add(now_ms + 1)
            }
            [_, Some(ms), _] => number(TIMER_DELAY_MS, ms)?.saturating_add(now_ms + 1),
            [.., time] => number(TIMER_DELIVER_MS, time.unwrap_or_default())?,
        };
        if due_ms > now_ms + 1 + MAX_DELAY.as_millis() as i64 {
            refuse!(
                MESSAGE_ILLEGAL,
                "the timer is more than {} ahead",
                humantime::format_duration(MAX_DELAY)
            );
        }
        Ok((due_ms > now_ms).then_some(Plan { reason: Reason::Timer, due_ms }))
    }

    fn plan_transaction(&self, settings: &Settings, level: i64) -> Result<Plan, Refusal> {
        if level > 0 || self.has_timer() {
            refuse!(MESSAGE_ILLEGAL, "a transactional message cannot be delayed too");
        }
        if !self.has_producer_group {
            refuse!(MESSAGE_ILLEGAL, "a transactional message needs PGROUP, to know whom to check back with");
        }
        let immunity = self.immunity_seconds.and_then(parse_integer).map(Duration::from_secs);
        let first_check = immunity.unwrap_or(settings.transaction_timeout).min(MAX_DELAY);
        Ok(Plan { reason: Reason::Transaction, due_ms: from_now(first_check) })
    }
}

impl Plan {
    /// Levels count from 1, and one past the last means the last.
    pub fn at_level(settings: &Settings, level: i64) -> Self {
        let level = level.clamp(1, settings.delay_levels.len() as i64) as usize;
        Self { reason: Reason::Level(level), due_ms: from_now(settings.delay_levels[level - 1]) }
    }

    pub fn sort(self) -> Sort {
        if matches!(self.reason, Reason::Transaction) { Sort::Half } else { Sort::Timer }
    }

    pub fn is_recallable(self) -> bool {
        matches!(self.reason, Reason::Timer)
    }

    /// Copies properties, with those that Java leaves on such a message.
    pub fn mark(self, encoded: &[u8], topic: &str, queue: u16, unique_key: &[u8], out: &mut impl BufMut) {
        let (mut queue_digits, mut digits) = (itoa::Buffer::new(), itoa::Buffer::new());
        let topic = (properties::REAL_TOPIC, topic.as_bytes());
        let queue = (properties::REAL_QID, queue_digits.format(queue).as_bytes());
        let changes: &[(&[u8], &[u8])] = match self.reason {
            Reason::Level(level) => &[
                topic,
                queue,
                (DELAY, digits.format(level).as_bytes()),
                (TIMER_DELAY_SEC, b""),
                (TIMER_DELAY_MS, b""),
                (TIMER_DELIVER_MS, b""),
            ],
            Reason::Timer => {
                &[topic, queue, (properties::TIMER_OUT_MS, digits.format(self.due_ms).as_bytes())]
            }
            Reason::Transaction => &[(properties::TRANSACTION_ID, unique_key)],
        };
        properties::put_with(out, encoded, changes);
    }
}

/// Java's five fields, and a sixth that finds the message.
pub fn recall_handle(
    node: &Node,
    topic: TopicId,
    due_ms: i64,
    unique_key: &[u8],
    handle: Handle,
) -> Option<String> {
    let (catalog, broker, key) =
        (node.catalog.load(), &node.settings.broker_name, str::from_utf8(unique_key).ok()?);
    let topic = &catalog.topic_by_id(topic)?.name;
    Some(URL_SAFE.encode(format!("v1 {topic} {broker} {} {key} {}", due_ms + 1, handle.0)))
}

pub(super) fn recall(call: &Call<'_>) -> Handled {
    let header: Recall<'_> = call.command.fields()?;
    call.permit(Right::Publish, header.topic)?;
    let topic = call.topic(header.topic)?;
    let text = URL_SAFE_NO_PAD
        .decode(header.handle.trim_end_matches('='))
        .ok()
        .and_then(|bytes| String::from_utf8(bytes).ok());
    let fields = text.as_deref().and_then(|text| {
        let (rest, handle) = text
            .strip_prefix(&format!("v1 {} {} ", topic.name, call.settings().broker_name))?
            .rsplit_once(' ')?;
        Some((rest.split_once(' ')?.1.to_owned(), records::resolve(call.catalog, handle.parse().ok()?).ok()?))
    });
    let Some((unique_key, handle)) = fields else {
        refuse!(
            ILLEGAL_OPERATION,
            "the recall handle is not one that this broker gave for the topic {}",
            topic.name
        );
    };
    let verdict = Verdict::Recall { topic: topic.id, unique_key: unique_key.clone().into() };
    call.submit_then(handle.shard(), Request::Settle { handle, verdict }, move |responder, outcome| {
        match outcome {
            Outcome::Done => responder.succeed(&RecallReply { msg_id: &unique_key }, &[]),
            other => Err(Refusal {
                code: hypergol_remoting::code::response::ILLEGAL_OPERATION,
                ..unexpected(other)
            }),
        }
    })
}
