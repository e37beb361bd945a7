//! Consumer groups and their offsets.

use std::collections::BTreeMap;

use hypergol_remoting::admin::{GroupTable, QueueProgress, QueueTable};
use hypergol_remoting::bodies::GroupConfig;
use hypergol_remoting::headers::{DeleteGroup, GetConsumeStats, Page, ResetOffset};
use hypergol_shards::ResetTo;

use super::{Call, Reply, Served, page_of};
use crate::access::Right;
use crate::admin::changes::reset_by_time;
use crate::admin::queues::Scope;

pub(super) async fn update(call: &Call<'_>) -> Served {
    call.admin.put_group(call.caller, serde_json::from_slice(call.command.body)?).await?;
    Ok(Reply::default())
}

pub(super) async fn delete(call: &Call<'_>) -> Served {
    call.admin.delete_group(call.caller, call.command.fields::<DeleteGroup<'_>>()?.group).await?;
    Ok(Reply::default())
}

pub(super) fn all(call: &Call<'_>) -> Served {
    let visible =
        call.admin.paced(call.catalog.groups()).filter(|group| call.caller.may(Right::Group, &group.name));
    let (groups, mut subscription_group_table) = (visible.collect::<Vec<_>>(), BTreeMap::new());
    for group in call.admin.paced(page_of(&groups, call.command.fields::<Page>()?.first_group)) {
        let config = GroupConfig { group_name: group.name.to_string(), settings: group.settings.clone() };
        subscription_group_table.insert(group.name.to_string(), config);
    }
    let table = GroupTable { subscription_group_table, data_version: call.data_version() };
    Ok(call.json(&table)?.with("totalGroupNum", groups.len()))
}

/// As in Java, a group or topic that does not exist has no rows.
pub(super) async fn progress(call: &Call<'_>) -> Served {
    let header: GetConsumeStats<'_> = call.command.fields()?;
    call.caller.permit(Right::Group, header.group)?;
    let mut readers = Vec::new();
    match (call.catalog.group(header.group), header.topics.or(header.topic)) {
        (None, _) => {}
        (Some(group), None) => {
            readers = call.admin.readers(call.catalog, call.caller, Scope::Group(group)).await?
        }
        (Some(group), Some(names)) => {
            for name in names.split(';').collect::<std::collections::BTreeSet<_>>() {
                call.caller.permit(Right::Inspect, name)?;
                readers.extend(call.catalog.topic(name).map(|topic| (group, topic)));
            }
        }
    }
    let per_second = {
        let ledger = call.admin.ledger().await?;
        readers.iter().fold(0.0, |sum, (group, topic)| sum + ledger.rate(ledger.got_by(group.id, topic.id)))
    };
    let mut rows = Vec::new();
    for progress in call.admin.progress(&readers).await? {
        let times = call
            .admin
            .store_times(&progress.queues, |queue| queue.standing.committed?.checked_sub(1))
            .await?;
        for (queue, time_ms) in call.admin.paced(progress.queues).zip(times) {
            let row = QueueProgress {
                broker_offset: queue.standing.max as i64,
                consumer_offset: queue.position() as i64,
                pull_offset: queue.pulled() as i64,
                last_timestamp: time_ms.unwrap_or(0),
            };
            rows.push((call.queue(&progress.topic.name, queue.key.queue.into()), row));
        }
    }
    Ok(QueueTable { rows, per_second }.encode(Some("consumeTps"))?.into())
}

pub(super) async fn reset(call: &Call<'_>) -> Served {
    let header: ResetOffset<'_> = call.command.fields()?;
    let queue_id = header.queue_id.filter(|&id| id >= 0);
    let to = match header.offset.filter(|_| queue_id.is_some()) {
        Some(offset @ 0..) => ResetTo::Offset(offset as u64),
        _ => reset_by_time(header.time_ms),
    };
    let offsets = call.admin.reset_offsets(call.caller, (header.group, header.topic), queue_id, to).await?;
    let rows = offsets.into_iter().map(|(id, offset)| (call.queue(header.topic, id), offset)).collect();
    Ok(QueueTable { rows, per_second: 0.0 }.encode(None)?.into())
}
