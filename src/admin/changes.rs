//! Everything that an operator can change. Each checks the caller's right, and logs who asked.

use std::fmt::Arguments;
use std::sync::atomic::Ordering;

use futures::future::try_join_all;
use hypergol_remoting::bodies::GroupConfig;
use hypergol_remoting::properties;
use hypergol_remoting::record::Origin;
use hypergol_shards::catalog::TopicSettings;
use hypergol_shards::{Append, Content, GroupQueue, Marks, Outcome, Request, ResetTo, Verdict};

use super::Admin;
use crate::access::Caller;
use crate::control::Command;
use crate::handlers::{choose_queue, locate};
use crate::names;
use crate::records::{self, decode};
use crate::refusal::{Refusal, existing_topic, refuse, unexpected};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    Recheck,
    Commit,
    Rollback,
}

pub fn log_change(caller: &Caller, what: Arguments<'_>) {
    tracing::info!(by = %caller, "{what}");
}

/// A negative time is the end.
pub fn reset_by_time(time_ms: i64) -> ResetTo {
    if time_ms < 0 { ResetTo::End } else { ResetTo::Time(time_ms) }
}

fn check_is_users(topic: &str) -> Result<(), Refusal> {
    if names::is_system(topic) {
        refuse!(INVALID_PARAMETER, "the topic {topic:?} belongs to the system");
    }
    names::check_topic(topic)
}

impl Admin {
    pub(super) async fn put_topic(
        &self,
        caller: &Caller,
        name: &str,
        settings: TopicSettings,
        edits: &str,
    ) -> Result<(), Refusal> {
        caller.check_admin_if_known()?;
        check_is_users(name)?;
        let current = || self.catalog().topic(name).map(|topic| topic.settings.clone());
        let (before, may_change) = (current(), caller.check_admin());
        self.control(Command::UpdateTopic {
            name: name.into(),
            settings,
            attribute_edits: edits.into(),
            may_change,
        })
        .await?;
        if let Some(now) = current().filter(|now| Some(now) != before.as_ref()) {
            log_change(caller, format_args!("set the topic {name} to {now:?}"));
        }
        Ok(())
    }

    pub(super) async fn delete_topic(&self, caller: &Caller, name: &str) -> Result<(), Refusal> {
        check_is_users(name)?;
        caller.check_admin()?;
        self.control(Command::DeleteTopic(name.into())).await?;
        log_change(caller, format_args!("deleted the topic {name}"));
        Ok(())
    }

    pub(super) async fn put_group(&self, caller: &Caller, config: GroupConfig) -> Result<(), Refusal> {
        caller.check_admin_if_known()?;
        self.control(Command::UpdateGroup { config: config.clone(), may_change: caller.check_admin() })
            .await?;
        log_change(caller, format_args!("set the group {} to {:?}", config.group_name, config.settings));
        Ok(())
    }

    pub(super) async fn delete_group(&self, caller: &Caller, name: &str) -> Result<(), Refusal> {
        caller.check_admin()?;
        self.control(Command::DeleteGroup(name.into())).await?;
        log_change(caller, format_args!("deleted the group {name:?}"));
        Ok(())
    }

    /// In one queue, or in all that are readable. Returns each with its new offset.
    pub(super) async fn reset_offsets(
        &self,
        caller: &Caller,
        (group_name, topic): (&str, &str),
        queue_id: Option<i32>,
        to: ResetTo,
    ) -> Result<Vec<(i32, u64)>, Refusal> {
        caller.check_admin()?;
        let catalog = self.catalog();
        let topic = existing_topic(&catalog, topic)?;
        let group = catalog.group(group_name).ok_or_else(|| Refusal::no_such_group(group_name))?.id;
        let count = topic.settings.read_queues;
        let resets = queue_id.map_or(0..=i32::from(count) - 1, |id| id..=id).map(async |id| {
            let (queue, shard) = locate(topic, id, count)?;
            match self.ask(shard, Request::ResetOffset { key: GroupQueue { group, queue }, to }).await? {
                Outcome::Offset(Some(offset)) => Ok((id, offset)),
                other => Err(unexpected(other)),
            }
        });
        let offsets = try_join_all(resets).await?;
        let queues = queue_id.map_or("all queues".into(), |id| format!("queue {id}"));
        log_change(
            caller,
            format_args!("reset the group {group_name} in {queues} of {} to {to:?}", topic.name),
        );
        Ok(offsets)
    }

    /// All or none.
    pub(super) async fn set_controls(
        &self,
        caller: &Caller,
        pairs: Vec<(String, String)>,
    ) -> Result<(), Refusal> {
        caller.check_admin()?;
        self.control(Command::SetControls(pairs.clone())).await?;
        pairs
            .iter()
            .for_each(|(key, value)| log_change(caller, format_args!("set {key} to {:?}", value.trim())));
        Ok(())
    }

    pub(super) fn set_routes_writable(&self, caller: &Caller, is_writable: bool) -> Result<(), Refusal> {
        caller.check_admin()?;
        self.node.is_write_perm_wiped.store(!is_writable, Ordering::Relaxed);
        log_change(
            caller,
            format_args!("{} the routes' write permission", if is_writable { "restored" } else { "wiped" }),
        );
        Ok(())
    }

    /// The id may also be that of the copy which a transaction gets when it has used up its checks.
    pub(super) async fn decide(
        &self,
        caller: &Caller,
        offset_id: &str,
        decision: Decision,
    ) -> Result<(), Refusal> {
        caller.check_admin()?;
        let mut handle = self.resolve(offset_id)?;
        let bytes = self.fetch(caller, handle).await?;
        let record = decode(&bytes);
        if record.topic == names::EXHAUSTED_TOPIC.as_bytes() {
            handle = records::resolve(&self.catalog(), record.origin.prepared_offset as i64)?;
        }
        let producer_group =
            properties::get(record.properties, properties::PGROUP).unwrap_or_default().into();
        let (verdict, done) = match decision {
            Decision::Recheck => (Verdict::Recheck, "asked again about"),
            Decision::Commit => (Verdict::Commit { producer_group }, "committed"),
            Decision::Rollback => (Verdict::Rollback { producer_group }, "rolled back"),
        };
        match self.ask(handle.shard(), Request::Settle { handle, verdict }).await? {
            Outcome::Done | Outcome::Stored(_) => {
                log_change(caller, format_args!("{done} the transaction {}", record.offset_id()))
            }
            other => return Err(unexpected(other)),
        }
        Ok(())
    }

    /// Gives a dead letter to its group again, and to no other.
    pub(super) async fn resend(&self, caller: &Caller, offset_id: &str) -> Result<(), Refusal> {
        caller.check_admin()?;
        let bytes = self.fetch(caller, self.resolve(offset_id)?).await?;
        let record = decode(&bytes);
        let topic = String::from_utf8_lossy(record.topic);
        let Some(group) = topic.strip_prefix(names::DEAD_LETTER_PREFIX) else {
            refuse!(INVALID_PARAMETER, "that message is in {topic}, and is no dead letter");
        };
        let (catalog, retry_topic) = (self.catalog(), names::retry_topic(group));
        self.settings().controls(&catalog).check_permission(hypergol_remoting::headers::perm::WRITE)?;
        let (queue, shard) = choose_queue(existing_topic(&catalog, &retry_topic)?, -1)?;
        let (sys_flag, encoded) = records::revived(&record);
        let origin = Origin { sys_flag, reconsume_times: 0, prepared_offset: 0, ..record.origin };
        let (marks, body) = (Marks::of(&encoded), bytes.slice_ref(record.body));
        let content = Content::One { flag: record.flag, marks, body, properties: encoded.into() };
        match self.ask(shard, Request::Append(Append { queue, origin, content, hold: None })).await? {
            Outcome::Stored(_) => {
                log_change(caller, format_args!("resent the dead letter {} to {group}", record.offset_id()))
            }
            other => return Err(unexpected(other)),
        }
        Ok(())
    }
}
