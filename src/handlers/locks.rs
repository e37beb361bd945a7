//! The queue locks of orderly consumers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use hypergol_remoting::bodies::{LockReply, LockRequest, MessageQueue};
use hypergol_shards::catalog::Group;
use hypergol_shards::{GroupQueue, Outcome, Request, ShardId};

use super::{Call, Handled, Next};
use crate::access::Right;
use crate::control::Command;
use crate::names;
use crate::refusal::{Refusal, unexpected};

/// The queues of a request that are ours.
struct Wanted {
    queues: BTreeMap<GroupQueue, MessageQueue>,
    by_shard: BTreeMap<ShardId, Vec<GroupQueue>>,
}

impl Wanted {
    fn new(call: &Call<'_>, group: &Group, queues: Vec<MessageQueue>) -> Self {
        let mut wanted = Self { queues: BTreeMap::new(), by_shard: BTreeMap::new() };
        for named in queues {
            if let Some((queue, shard)) = call.find_queue(&named.topic, named.queue_id) {
                let key = GroupQueue { group: group.id, queue };
                if wanted.queues.insert(key, named).is_none() {
                    wanted.by_shard.entry(shard).or_default().push(key);
                }
            }
        }
        wanted
    }
}

fn permitted_request(call: &Call<'_>) -> Result<LockRequest, Refusal> {
    let request: LockRequest = call.json_body()?;
    names::check_client_id(&request.client_id)?;
    call.permit(Right::Group, &request.consumer_group)?;
    request.mq_set.iter().try_for_each(|queue| call.permit(Right::Subscribe, &queue.topic))?;
    Ok(request)
}

pub(super) fn lock(call: &Call<'_>) -> Handled {
    let request = permitted_request(call)?;
    let Some(group) = call.catalog.group(&request.consumer_group) else {
        return Ok(Next::create(Command::AutoCreateGroup(request.consumer_group)));
    };
    let (Wanted { mut queues, by_shard }, owner) =
        (Wanted::new(call, group, request.mq_set), Arc::from(request.client_id));
    let requests =
        by_shard.into_iter().map(|(shard, keys)| (shard, Request::Lock { owner: Arc::clone(&owner), keys }));
    call.gather(requests, move |responder, outcomes| {
        let mut granted = Vec::new();
        for outcome in outcomes {
            let Outcome::Locked(keys) = outcome else { return Err(unexpected(outcome)) };
            responder
                .connection
                .session
                .borrow_mut()
                .locks
                .extend(keys.iter().map(|&key| (key, Instant::now())));
            granted.extend(keys.iter().filter_map(|key| queues.remove(key)));
        }
        responder.succeed_with_json(&LockReply { granted })
    })
}

pub(super) fn unlock(call: &Call<'_>) -> Handled {
    let request = permitted_request(call)?;
    // A group that does not exist holds no locks.
    let Some(group) = call.catalog.group(&request.consumer_group) else { return call.succeed(&(), &[]) };
    let (Wanted { queues, by_shard }, owner) =
        (Wanted::new(call, group, request.mq_set), Arc::from(request.client_id));
    queues.keys().for_each(|key| _ = call.connection.session.borrow_mut().locks.remove(key));
    let requests = by_shard
        .into_iter()
        .map(|(shard, keys)| (shard, Request::Unlock { owner: Arc::clone(&owner), keys }));
    call.gather(requests, |responder, _| responder.succeed(&(), &[]))
}
