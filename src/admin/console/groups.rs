//! The list of groups, and the page of one.

use std::sync::Arc;

use foldhash::HashMap;
use hypergol_remoting::bodies::MessageModel;
use hypergol_remoting::peer::version_name;
use hypergol_shards::catalog::Group;
use maud::{Markup, html};

use super::parts::{self, action, age, badge, consent, count, group_link, rate, row, table, topic_link, url};
use super::{Page, Shown, Visit};
use crate::access::Right;
use crate::admin::ledger::Ledger;
use crate::admin::queues::{Progress, Scope};
use crate::control::{MemberView, Members};

impl<'a> Visit<'a> {
    pub(super) fn matching_groups(&self) -> Vec<&'a Group> {
        let allowed = self.catalog.groups().filter(|group| self.caller.may(Right::Group, &group.name));
        self.matching(allowed.map(|group| (&*group.name, group)))
    }
}

fn totals<'a>(ledger: &Ledger, all: impl Iterator<Item = &'a Progress<'a>>) -> (u64, f64) {
    all.fold((0, 0.0), |(lag, out), progress| {
        (lag + progress.lag(), out + ledger.rate(ledger.got_by(progress.group.id, progress.topic.id)))
    })
}

pub(super) async fn list(visit: &Visit<'_>) -> Shown {
    let (admin, all) = (visit.admin, visit.matching_groups());
    let (groups, pages) = visit.page_of(&all);
    let look = |members: &Members, group: &str| {
        (members.client_ids(group).len(), !members.conflicts(group).is_empty())
    };
    let online: HashMap<_, _> = admin.online_groups(look).await?.into_iter().collect();
    let mut progress = Vec::new();
    for &group in groups {
        progress.push(admin.progress_in(visit.catalog, visit.caller, Scope::Group(group)).await?);
    }
    let ledger = admin.ledger().await?;
    let rows = admin.paced(groups).zip(&progress).map(|(group, progress)| {
        let ((members, has_conflict), (lag, out)) = (online.get(&group.name).copied().unwrap_or_default(), totals(&ledger, progress.iter()));
        let state = html! {
            @if !group.settings.consume_enable { (badge("paused")) } @else if members > 0 { "online" } @else { span.quiet { "offline" } }
            @if has_conflict { " " (badge("conflict")) }
        };
        row![group_link(&group.name), state, members, count(lag), rate(out)]
    });
    let body = html! {
        (visit.search_form(None))
        (table(["Group", "State", "#Members", "#Behind by", "#Out/s"], rows, "No groups. One appears when its first consumer connects."))
        (pages)
    };
    Page::new("Groups", body)
}

pub(super) async fn one(visit: &Visit<'_>) -> Shown {
    let (admin, group) = (visit.admin, visit.group()?);
    let (name, shared_name) = (&*group.name, Arc::clone(&group.name));
    let (members, conflicts) = admin
        .members(move |members| (members.of_group(&shared_name), members.conflicts(&shared_name)))
        .await?;
    let progress = admin.progress_in(visit.catalog, visit.caller, Scope::Group(group)).await?;
    let all: Vec<_> = progress
        .iter()
        .flat_map(|progress| progress.queues.iter().map(move |queue| (progress.topic, queue)))
        .collect();
    let (queues, pages) = visit.page_of(&all);
    let times =
        admin.store_times(queues.iter().map(|&(_, queue)| queue), |queue| Some(queue.position())).await?;
    let (lag, out) = totals(&*admin.ledger().await?, progress.iter());

    let tiles = parts::tiles(&[
        ("State", if group.settings.consume_enable { "active" } else { "paused" }.into()),
        ("Members", members.len().to_string()),
        ("Behind by", count(lag)),
        ("Out/s", rate(out)),
    ]);
    let rows = queues.iter().zip(times).map(|(&(topic, queue), oldest_ms)| {
        let puller = members
            .iter()
            .find(|member| queue.last_pull.is_some_and(|(_, client)| client == member.connection));
        let (consumer, committed) = (
            puller.map_or("-", |member| &member.client.client_id),
            queue.standing.committed.map_or("-".into(), count),
        );
        row![
            topic_link(&topic.name),
            consumer,
            queue.key.queue,
            committed,
            count(queue.standing.max),
            count(queue.lag()),
            age(oldest_ms)
        ]
    });
    let (switch, label) =
        if group.settings.consume_enable { ("/group/pause", "Pause") } else { ("/group/resume", "Resume") };
    let reset_fields = html! {
        input name="topic" list="topics" required placeholder="Topic" aria-label="Topic" value=[progress.iter().map(|progress| &*progress.topic.name).find(|name| !name.starts_with('%'))];
        datalist #topics { @for progress in progress.iter().take(200) { option { (progress.topic.name) } } }
        input.wide name="from" required placeholder="start, end, 15m or 2027-01-04T16:00:00Z" aria-label="Where to";
        (consent("Messages will be skipped or repeated"))
    };
    let body = html! {
        @for conflict in conflicts { p.notice.bad { "Conflict: " (conflict) "." } }
        (tiles)
        div.actions {
            (action(switch, &[("group", name)], "", label))
            a.button href=(url("/retries", &[("group", name)])) { "Retries and dead letters" }
        }
        h2 { "Members" }
        (table(["Client", "Address", "Kind", "Subscriptions"], admin.paced(&members).map(member_row), "No consumer is connected."))
        h2 { "Queues" }
        (table(["Topic", "Last pulled by", "#Queue", "#Offset", "#End", "#Behind by", "#Oldest waiting"], rows, "It has no offsets yet."))
        (pages)
        h2 { "Reset offsets" }
        (action("/group/reset", &[("group", name)], reset_fields, "Reset"))
    };
    Page::new(name, body)
}

fn member_row(member: &MemberView) -> [Markup; 4] {
    let model = if member.model == MessageModel::Broadcasting { ", broadcast" } else { "" };
    let kind = format!(
        "{} {}, {}{model}",
        member.client.language,
        version_name(member.client.version),
        format!("{:?}", member.consume_type).to_lowercase()
    );
    let subscriptions = html! { @for (topic, data) in &member.subscriptions { div { (topic) " " code { (data.sub_string) } } } };
    row![member.client.client_id, member.client.client_addr, kind, subscriptions]
}
