//! What the console's forms do.

use hypergol_remoting::bodies::{GroupConfig, GroupSettings};
use hypergol_remoting::headers::perm;
use hypergol_shards::catalog::TopicSettings;
use serde::Deserialize;

use super::parts::url;
use super::{Fields, Visit};
use crate::admin::changes::{Decision, reset_by_time};
use crate::refusal::{Refusal, refuse};
use crate::server::controls::parse_permission;
use crate::text;

/// A link carries only which, so it cannot put words in our mouth.
#[derive(Debug, Clone, Copy, Deserialize)]
pub enum Done {
    Saved,
    Reset,
    Rechecked,
    Committed,
    RolledBack,
    Resent,
}

impl Done {
    pub fn sentence(self) -> &'static str {
        match self {
            Self::Saved => "Saved.",
            Self::Reset => "The offsets are reset. Running consumers follow with their next pull.",
            Self::Rechecked => "A producer is being asked again.",
            Self::Committed => "The transaction is committed.",
            Self::RolledBack => "The transaction is rolled back.",
            Self::Resent => "The message is in the group's retry topic again.",
        }
    }
}

pub fn invalid(remark: String) -> Refusal {
    Refusal::new(hypergol_remoting::code::response::INVALID_PARAMETER, remark)
}

/// Returns the page to go to.
pub(super) async fn carry_out(visit: &Visit<'_>) -> Result<String, Refusal> {
    let (admin, caller, Fields { topic, group, id, from, key, value, .. }) =
        (visit.admin, visit.caller, &visit.fields);
    let decide =
        async |decision, done| admin.decide(caller, id, decision).await.map(|()| ("/transactions", done));
    let (page, done) = match visit.path {
        "/topic/permission" => {
            let current = &visit.topic()?.settings;
            let perm = parse_permission(value).map_err(invalid)? | current.perm & perm::INHERIT;
            admin.put_topic(caller, topic, TopicSettings { perm, ..current.clone() }, "").await?;
            ("/topic", Done::Saved)
        }
        "/group/pause" | "/group/resume" => {
            let settings = GroupSettings {
                consume_enable: visit.path == "/group/resume",
                ..visit.group()?.settings.clone()
            };
            admin.put_group(caller, GroupConfig { group_name: group.clone(), settings }).await?;
            ("/group", Done::Saved)
        }
        "/group/reset" => {
            let to = reset_by_time(text::parse_destination(from.trim()).map_err(invalid)?);
            admin.reset_offsets(caller, (group, topic), None, to).await?;
            ("/group", Done::Reset)
        }
        "/transaction/recheck" => decide(Decision::Recheck, Done::Rechecked).await?,
        "/transaction/commit" => decide(Decision::Commit, Done::Committed).await?,
        "/transaction/rollback" => decide(Decision::Rollback, Done::RolledBack).await?,
        "/dead-letter/resend" => admin.resend(caller, id).await.map(|()| ("/retries", Done::Resent))?,
        "/controls" => admin
            .set_controls(caller, vec![(key.clone(), value.clone())])
            .await
            .map(|()| ("/controls", Done::Saved))?,
        other => refuse!(REQUEST_CODE_NOT_SUPPORTED, "there is no action {other}"),
    };
    Ok(url(page, &[("topic", topic), ("group", group), ("done", &format!("{done:?}"))]))
}
