//! The one writer of the catalog and of group membership. It runs on the main thread, off the message path.

mod members;
mod topics;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use hypergol_remoting::bodies::{ConsumerList, Heartbeat};
use hypergol_remoting::code::response;
use hypergol_shards::StoreError;
use hypergol_shards::catalog::{CatalogStore, Draft, TopicSettings};
use hypergol_shards::uring::Folder;

use self::members::Members;
use crate::core::{ClientId, Mail, Node};
use crate::refusal::{Refusal, refuse};

/// Commands that wait together share one write of the catalog.
const MAX_COMMANDS_PER_WRITE: usize = 256;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub enum Command {
    AutoCreateTopic {
        name: String,
        template: String,
        queues: i32,
    },
    AutoCreateGroup(String),
    /// Without `may_change`, it can only create.
    UpdateTopic {
        name: String,
        settings: TopicSettings,
        attribute_edits: String,
        may_change: bool,
    },
    Heartbeat(ClientId, Heartbeat),
    Leave(ClientId, String),
    Disconnected(ClientId),
    ListConsumers(String),
    ExpireMembers,
}

/// The body of the reply.
pub type Answer = Result<Vec<u8>, Refusal>;
pub type Commands = mpsc::UnboundedReceiver<(Command, oneshot::Sender<Answer>)>;

pub struct Control {
    node: Arc<Node>,
    store: CatalogStore<Folder>,
    members: Members,
}

impl Control {
    pub async fn start(mut store: CatalogStore<Folder>, node: Arc<Node>) -> Result<Self, StoreError> {
        let mut draft = store.draft();
        topics::ensure_built_in(&mut draft, &node.settings);
        store.commit(draft).await?;
        Ok(Self { node, store, members: Members::default() })
    }

    pub async fn run(mut self, commands: Commands) {
        let node = Arc::clone(&self.node);
        let expire = async move {
            loop {
                glommio::timer::sleep(EXPIRY_INTERVAL).await;
                drop(node.ask_control(Command::ExpireMembers));
            }
        };
        glommio::spawn_local(expire).detach();

        let mut batches = commands.ready_chunks(MAX_COMMANDS_PER_WRITE);
        while let Some(batch) = batches.next().await {
            self.carry_out(batch).await;
            glommio::yield_if_needed().await;
        }
    }

    async fn carry_out(&mut self, batch: Vec<(Command, oneshot::Sender<Answer>)>) {
        let mut draft = self.store.draft();
        let mut answers = Vec::new();
        for (command, asker) in batch {
            let needs_catalog = command.needs_catalog();
            answers.push((self.apply(command, &mut draft), needs_catalog, asker));
        }
        let failure = self.store.commit(draft).await.err().map(|error| {
            tracing::error!("cannot write the catalog: {error}");
            Refusal::new(
                response::SERVICE_NOT_AVAILABLE,
                "the broker cannot write its topics and groups to disk",
            )
        });
        for (answer, needs_catalog, asker) in answers {
            let _ = asker.send(failure.clone().filter(|_| needs_catalog).map_or(answer, Err));
        }
        for (client, group) in self.members.take_notices() {
            self.node.post(client.core(), Mail::Rebalance { client, group });
        }
    }

    fn apply(&mut self, command: Command, draft: &mut Draft) -> Answer {
        match command {
            Command::AutoCreateTopic { name, template, queues } => {
                topics::auto_create(draft, &name, &template, queues)?
            }
            Command::AutoCreateGroup(name) => topics::ensure_group(draft, &name)?,
            Command::UpdateTopic { name, settings, attribute_edits, may_change } => {
                topics::update(draft, &name, settings, &attribute_edits, may_change)?;
            }
            Command::Heartbeat(client, heartbeat) => {
                // One bad group must not cost a client its others.
                let mut outcome = Ok(());
                for consumer in heartbeat.consumer_data_set {
                    let created = topics::ensure_group_and_retry_topic(draft, &consumer.group_name);
                    if created.is_ok() {
                        self.members.heartbeat(client, &heartbeat.client_id, consumer, Instant::now());
                    }
                    outcome = outcome.and(created);
                }
                outcome?;
            }
            Command::Leave(client, group) => self.members.leave(client, &group),
            Command::Disconnected(client) => self.members.disconnect(client),
            Command::ExpireMembers => self.members.expire(Instant::now()),
            Command::ListConsumers(group) => {
                let consumer_id_list = self.members.client_ids(&group);
                if consumer_id_list.is_empty() {
                    refuse!(SYSTEM_ERROR, "the group {group:?} has no consumers");
                }
                return Ok(serde_json::to_vec(&ConsumerList { consumer_id_list })?);
            }
        }
        Ok(Vec::new())
    }
}

impl Command {
    /// Whether it has failed if the catalog cannot be written. Membership goes on without the disk.
    fn needs_catalog(&self) -> bool {
        matches!(self, Self::AutoCreateTopic { .. } | Self::AutoCreateGroup(_) | Self::UpdateTopic { .. })
    }
}
