//! Who is in which consumer group. Clients split the queues among themselves from this list.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use hypergol_remoting::bodies::{ConsumerData, MessageModel};

use crate::core::ClientId;

/// Four missed heartbeats.
const MEMBER_LIFETIME: Duration = Duration::from_secs(120);

#[derive(Debug)]
struct Member {
    client_id: String,
    model: MessageModel,
    topics: BTreeSet<String>,
    last_heartbeat: Instant,
}

#[derive(Debug, Default)]
pub struct Members {
    groups: HashMap<Arc<str>, BTreeMap<ClientId, Member>>,
    groups_of: HashMap<ClientId, BTreeSet<Arc<str>>>,
    /// The groups whose members must rebalance.
    changed: BTreeSet<Arc<str>>,
}

impl Members {
    pub fn heartbeat(&mut self, client: ClientId, client_id: &str, consumer: ConsumerData, now: Instant) {
        let group: Arc<str> = consumer.group_name.into();
        let topics =
            consumer.subscription_data_set.into_iter().map(|subscription| subscription.topic).collect();
        let member = Member {
            client_id: client_id.to_owned(),
            model: consumer.message_model,
            topics,
            last_heartbeat: now,
        };
        let members = self.groups.entry(Arc::clone(&group)).or_default();
        if members
            .get(&client)
            .is_none_or(|known| known.client_id != member.client_id || known.topics != member.topics)
        {
            self.changed.insert(Arc::clone(&group));
        }
        members.insert(client, member);
        self.groups_of.entry(client).or_default().insert(group);
    }

    pub fn leave(&mut self, client: ClientId, group: &str) {
        if let Some(group) = self.groups_of.get_mut(&client).and_then(|groups| groups.take(group)) {
            self.remove(client, group);
        }
    }

    pub fn disconnect(&mut self, client: ClientId) {
        for group in self.groups_of.remove(&client).unwrap_or_default() {
            self.remove(client, group);
        }
    }

    fn remove(&mut self, client: ClientId, group: Arc<str>) {
        let members = self.groups.get_mut(&group).expect("the two maps agree");
        members.remove(&client);
        if members.is_empty() {
            self.groups.remove(&group);
        }
        self.changed.insert(group);
    }

    pub fn expire(&mut self, now: Instant) {
        let silent = self.groups.iter().flat_map(|(group, members)| {
            let silent = members.iter().filter(|(_, member)| now >= member.last_heartbeat + MEMBER_LIFETIME);
            silent.map(|(&client, _)| (client, Arc::clone(group)))
        });
        for (client, group) in silent.collect::<Vec<_>>() {
            self.leave(client, &group);
        }
    }

    /// Each id once. A client that reconnects is briefly here twice, and nobody would take its second share.
    pub fn client_ids(&self, group: &str) -> Vec<String> {
        let members = self.groups.get(group).into_iter().flat_map(BTreeMap::values);
        members.map(|member| member.client_id.clone()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Who must be told to rebalance which group. A broadcast consumer takes every queue anyway.
    pub fn take_notices(&mut self) -> impl Iterator<Item = (ClientId, Arc<str>)> {
        std::mem::take(&mut self.changed).into_iter().flat_map(|group| {
            let sharing = self
                .groups
                .get(&group)
                .into_iter()
                .flatten()
                .filter(|(_, member)| member.model == MessageModel::Clustering);
            sharing.map(move |(&client, _)| (client, Arc::clone(&group)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn beat(
        members: &mut Members,
        client: u64,
        id: &str,
        message_model: MessageModel,
        now: Instant,
    ) -> Vec<u64> {
        let consumer =
            ConsumerData { group_name: "g".into(), message_model, subscription_data_set: Vec::new() };
        members.heartbeat(ClientId(client), id, consumer, now);
        notified(members)
    }

    fn notified(members: &mut Members) -> Vec<u64> {
        members.take_notices().map(|(client, _)| client.0).collect()
    }

    #[test]
    fn members_hear_of_joins_and_of_a_silent_member_but_not_of_repeats() {
        let (mut members, start) = (Members::default(), Instant::now());
        assert_eq!(beat(&mut members, 1, "a", MessageModel::Clustering, start), [1]);
        assert_eq!(beat(&mut members, 2, "b", MessageModel::Clustering, start), [1, 2]);
        assert!(
            beat(&mut members, 2, "b", MessageModel::Clustering, start + Duration::from_secs(30)).is_empty()
        );
        members.expire(start + Duration::from_secs(119));
        assert_eq!(members.client_ids("g"), ["a", "b"]);
        members.expire(start + Duration::from_secs(120));
        assert_eq!((notified(&mut members), members.client_ids("g")), (vec![2], vec!["b".to_owned()]));

        members.disconnect(ClientId(1));
        members.disconnect(ClientId(2));
        assert!(members.groups.is_empty() && members.groups_of.is_empty());
    }

    #[test]
    fn broadcast_consumers_get_no_notices_and_a_reconnected_client_is_listed_once() {
        let mut members = Members::default();
        assert!(beat(&mut members, 1, "a", MessageModel::Broadcasting, Instant::now()).is_empty());
        assert!(beat(&mut members, 2, "a", MessageModel::Broadcasting, Instant::now()).is_empty());
        assert_eq!(members.client_ids("g"), ["a"]);
    }
}
