//! Where producers are connected, for check-backs and replies. The cores read it as a snapshot.

use std::sync::Arc;

use rpds::{HashTrieMapSync, RedBlackTreeSetSync};

use crate::core::ClientId;

type Directory = HashTrieMapSync<Arc<str>, RedBlackTreeSetSync<ClientId>>;

#[derive(Debug, Clone, Default)]
pub struct Producers {
    by_client_id: Directory,
    by_group: Directory,
}

impl Producers {
    pub fn with_id(&self, client_id: &str) -> Option<ClientId> {
        self.by_client_id.get(client_id)?.last().copied()
    }

    /// At random, so that one producer that never answers cannot use up a transaction's checks.
    pub fn any_of(&self, group: &str) -> Option<ClientId> {
        let clients = self.by_group.get(group)?;
        clients.iter().nth(fastrand::usize(..clients.size())).copied()
    }

    pub(super) fn set(
        &mut self,
        client: ClientId,
        client_id: &Arc<str>,
        groups: &[Arc<str>],
        is_present: bool,
    ) {
        let set = |directory: &mut Directory, name: &Arc<str>| {
            let clients = directory.get(name).cloned().unwrap_or_default();
            match if is_present { clients.insert(client) } else { clients.remove(&client) } {
                none if none.is_empty() => drop(directory.remove_mut(name)),
                clients => directory.insert_mut(Arc::clone(name), clients),
            }
        };
        set(&mut self.by_client_id, client_id);
        groups.iter().for_each(|group| set(&mut self.by_group, group));
    }
}
