//! The only settings that change at run time. They go by the keys of Java's `updateBrokerConfig`.

use std::time::Duration;

use hypergol_remoting::headers::perm;
use hypergol_shards::catalog::{Override, Overrides};

use crate::refusal::{Refusal, refuse};
use crate::text;

pub const PERMISSION: &str = "brokerPermission";
pub const CREATES_TOPICS: &str = "autoCreateTopicEnable";
pub const CREATES_GROUPS: &str = "autoCreateSubscriptionGroup";
pub const RETENTION: &str = "fileReservedTime";
const HOUR_SECONDS: u64 = 3600;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Controls {
    pub permission: u8,
    pub creates_topics: bool,
    pub creates_groups: bool,
    pub retention: Duration,
}

impl Controls {
    #[inline]
    pub fn under(self, overrides: &Overrides) -> Self {
        Self {
            permission: overrides.permission.over(self.permission),
            creates_topics: overrides.creates_topics.over(self.creates_topics),
            creates_groups: overrides.creates_groups.over(self.creates_groups),
            retention: overrides.retention.over(self.retention),
        }
    }

    pub fn as_overrides_of(self, configured: Self) -> Overrides {
        Overrides {
            permission: Override::new(self.permission, configured.permission),
            creates_topics: Override::new(self.creates_topics, configured.creates_topics),
            creates_groups: Override::new(self.creates_groups, configured.creates_groups),
            retention: Override::new(self.retention, configured.retention),
        }
    }

    pub fn set(&mut self, key: &str, value: &str) -> Result<(), Refusal> {
        let value = value.trim().to_ascii_lowercase();
        let (is_set, expected) = match key {
            PERMISSION => (parse_permission(&value).map(|bits| self.permission = bits).is_ok(), PERMISSIONS),
            CREATES_TOPICS => {
                (value.parse().map(|is_on| self.creates_topics = is_on).is_ok(), "true or false")
            }
            CREATES_GROUPS => {
                (value.parse().map(|is_on| self.creates_groups = is_on).is_ok(), "true or false")
            }
            RETENTION => {
                let time = parse_retention(&if value.parse::<u64>().is_ok() {
                    format!("{value}h")
                } else {
                    value.clone()
                });
                (time.map(|time| self.retention = time).is_ok(), "a number of hours, or a time such as 90m")
            }
            _ => refuse!(
                INVALID_PARAMETER,
                "{key:?} cannot change at run time; only {PERMISSION}, {CREATES_TOPICS}, {CREATES_GROUPS} and {RETENTION} can"
            ),
        };
        if !is_set {
            refuse!(INVALID_PARAMETER, "{key} must be {expected}, and not {value:?}");
        }
        Ok(())
    }

    pub fn properties(self) -> [(&'static str, String); 4] {
        let retention = match self.retention.as_secs() {
            seconds if seconds.is_multiple_of(HOUR_SECONDS) => (seconds / HOUR_SECONDS).to_string(),
            seconds => format!("{seconds}s"),
        };
        [
            (PERMISSION, self.permission.to_string()),
            (CREATES_TOPICS, self.creates_topics.to_string()),
            (CREATES_GROUPS, self.creates_groups.to_string()),
            (RETENTION, retention),
        ]
    }

    #[inline]
    pub fn check_permission(self, bit: u8) -> Result<(), Refusal> {
        if self.permission & bit == 0 {
            refuse!(NO_PERMISSION, "the broker's {PERMISSION} is {}", text::permission(self.permission));
        }
        Ok(())
    }

    /// What a route says of a topic with the permission `bits`.
    pub fn route_perm(self, bits: u8) -> u8 {
        bits & (self.permission | perm::INHERIT)
    }
}

pub const PERMISSION_BITS: [u8; 4] = [6, 4, 2, 0];
const PERMISSIONS: &str = "read-write (6), read-only (4), write-only (2) or none (0)";

pub fn parse_permission(text: &str) -> Result<u8, String> {
    let is_named = |&bits: &u8| {
        text.eq_ignore_ascii_case(text::permission(bits))
            || text.parse().is_ok_and(|given: u8| given & !perm::INHERIT == bits)
    };
    PERMISSION_BITS.into_iter().find(is_named).ok_or_else(|| format!("expected {PERMISSIONS}"))
}

pub fn parse_retention(text: &str) -> anyhow::Result<Duration> {
    let time = humantime::parse_duration(text)?;
    anyhow::ensure!((1..=u32::MAX.into()).contains(&time.as_secs()), "it must be from 1s to 100years");
    Ok(time)
}
