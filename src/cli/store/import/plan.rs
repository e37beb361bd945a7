//! The catalog that a Java store becomes, and what each of its queues must end up with.

use std::ops::Range;
use std::sync::Arc;

use anyhow::ensure;
use foldhash::HashMap;
use hypergol_remoting::headers::{TEMPLATE_TOPIC, perm};
use hypergol_remoting::record::Record;
use hypergol_shards::catalog::{CatalogStore, Draft, SharedCatalog, TopicSettings};
use hypergol_shards::{GroupQueue, QueueKey, ShardId};

use crate::cli::store::on_ring;
use crate::java_store::{ConsumeQueue, JavaStore};
use crate::names;
use crate::server::folder::DataFolder;

/// A queue, as the walk through the log fills it.
struct Filling {
    key: QueueKey,
    shard: ShardId,
    offsets: Range<u64>,
    /// Records outside these are of an earlier topic with its name.
    positions: Range<u64>,
    next_offset: u64,
}

/// One shard's queues and consumer offsets.
#[derive(Debug, Clone, Default)]
pub struct Ending {
    pub queues: Vec<(QueueKey, Range<u64>)>,
    pub offsets: Vec<(GroupQueue, u64)>,
}

pub struct Plan {
    pub catalog: SharedCatalog,
    /// Topics that have queues and no settings, such as light message queues.
    pub left_out: Vec<String>,
    pub offset_count: usize,
    queues: HashMap<Vec<u8>, Vec<Filling>>,
    offsets: Vec<(GroupQueue, ShardId, u64)>,
}

/// Java's other topics hold its own state, which is imported as what it means.
fn is_wanted(store: &JavaStore, topic: &str) -> bool {
    let is_javas =
        names::is_internal(topic) && topic != names::EXHAUSTED_TOPIC || topic.starts_with("RMQ_SYS_ROCKSDB_");
    !is_javas && topic != TEMPLATE_TOPIC && (topic != "BenchmarkTest" || store.queues.contains_key(topic))
}

fn add_topics_and_groups(draft: &mut Draft, store: &JavaStore) {
    for (name, config) in store.topics.iter().filter(|(name, _)| is_wanted(store, name)) {
        let mut settings = TopicSettings::from(config.clone());
        settings.perm &= if name == names::EXHAUSTED_TOPIC {
            perm::READ
        } else {
            perm::READ | perm::WRITE | perm::INHERIT
        };
        // A topic that has been narrowed still has the messages of its other queues.
        let last_queue = store.queues.get(name).and_then(|queues| queues.keys().next_back());
        let ever = last_queue.map_or(0, |last| last.saturating_add(1)).max(settings.write_queues);
        draft.put_topic(name, TopicSettings { write_queues: ever, ..settings.clone() });
        draft.put_topic(name, settings);
    }
    for (name, config) in &store.groups {
        draft.ensure_group(name);
        draft.edit_group(name, |group| group.settings = config.settings.clone());
    }
    // Java keeps a deleted group's offsets, for when it comes back.
    for (topic, group) in store.offsets.keys() {
        if draft.topic(topic).is_some() {
            draft.ensure_group(group);
        }
    }
}

impl Plan {
    /// Writes the catalog.
    pub fn make(store: &JavaStore, folder: &DataFolder, shard_count: usize) -> anyhow::Result<Self> {
        let shared = on_ring(async {
            let mut catalog = CatalogStore::open(folder.catalog()?).await?;
            catalog.start(shard_count).await?;
            let mut draft = catalog.draft();
            add_topics_and_groups(&mut draft, store);
            catalog.commit(draft).await?;
            Ok(Arc::clone(catalog.shared()))
        })?;
        let (catalog, never_written) = (shared.load_full(), ConsumeQueue::default());
        let of_java = |topic: &str, queue: u16| {
            store.queues.get(topic).and_then(|queues| queues.get(&queue)).unwrap_or(&never_written)
        };
        let queues = catalog.topics().map(|topic| {
            let fillings = topic.queues().map(|(key, shard)| {
                let ConsumeQueue { offsets, positions, .. } = of_java(&topic.name, key.queue);
                Filling {
                    key,
                    shard,
                    offsets: offsets.clone(),
                    positions: positions.clone(),
                    next_offset: offsets.start,
                }
            });
            (topic.name.as_bytes().to_vec(), fillings.collect())
        });
        let mut offsets = Vec::new();
        for ((name, group), by_queue) in &store.offsets {
            let Some((topic, group)) = catalog.topic(name).zip(catalog.group(group)) else { continue };
            offsets.extend(by_queue.iter().filter_map(|(&id, &offset)| {
                let ((queue, shard), offset) = (topic.locate(id)?, u64::try_from(offset).ok()?);
                Some((
                    GroupQueue { group: group.id, queue },
                    shard,
                    offset.min(of_java(name, id).offsets.end),
                ))
            }));
        }
        let left_out = store
            .queues
            .keys()
            .filter(|name| is_wanted(store, name) && catalog.topic(name).is_none())
            .cloned()
            .collect();
        Ok(Self { queues: queues.collect(), catalog: shared, left_out, offset_count: offsets.len(), offsets })
    }

    /// Where the log's next record goes, unless it belongs to no queue of ours.
    #[inline]
    pub fn take(&mut self, record: &Record<'_>) -> anyhow::Result<Option<(QueueKey, ShardId)>> {
        let queue =
            self.queues.get_mut(record.topic).and_then(|queues| queues.get_mut(record.queue_id as usize));
        let Some(queue) = queue.filter(|queue| queue.positions.contains(&record.log_offset)) else {
            return Ok(None);
        };
        ensure!(
            record.queue_offset == queue.next_offset,
            "the message at position {} has offset {} of {} queue {}, where {} is due",
            record.log_offset,
            record.queue_offset,
            record.topic.escape_ascii(),
            record.queue_id,
            queue.next_offset
        );
        queue.next_offset += 1;
        Ok(Some((queue.key, queue.shard)))
    }

    pub fn locate(&self, topic: &str, queue_id: u32) -> Option<(QueueKey, ShardId)> {
        self.queues.get(topic.as_bytes())?.get(queue_id as usize).map(|queue| (queue.key, queue.shard))
    }

    /// For each shard, once every queue is full.
    pub fn endings(&self) -> anyhow::Result<Vec<Ending>> {
        let mut endings = vec![Ending::default(); self.catalog.load().shard_count()];
        for (topic, queue) in
            self.queues.iter().flat_map(|(topic, queues)| queues.iter().map(move |queue| (topic, queue)))
        {
            let (found, end) = (queue.next_offset, queue.offsets.end);
            ensure!(
                found == end,
                "{} queue {} ends at offset {end}, and the log has it up to {found}",
                topic.escape_ascii(),
                queue.key.queue
            );
            endings[usize::from(queue.shard.0)]
                .queues
                .extend((end > 0).then(|| (queue.key, queue.offsets.clone())));
        }
        self.offsets
            .iter()
            .for_each(|&(key, shard, offset)| endings[usize::from(shard.0)].offsets.push((key, offset)));
        Ok(endings)
    }
}
