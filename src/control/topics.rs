//! The rules by which topics and groups come to be.

use std::collections::BTreeMap;

use hypergol_remoting::headers::{TEMPLATE_TOPIC, perm};
use hypergol_shards::catalog::{Draft, TopicSettings};

use crate::names;
use crate::refusal::{Refusal, refuse};
use crate::server::controls::Controls;
use crate::server::settings::Settings;

const MAX_TOPICS: usize = 200_000;
const MAX_QUEUES: usize = 1_000_000;
const MAX_ATTRIBUTES_BYTES: usize = 4096;
const READ_WRITE: u8 = perm::READ | perm::WRITE;

fn with_queues(queues: u16, perm: u8) -> TopicSettings {
    TopicSettings { read_queues: queues, write_queues: queues, perm, ..TopicSettings::default() }
}

pub fn ensure_built_in(draft: &mut Draft, settings: &Settings) {
    let (all, reply_topic) =
        (READ_WRITE | perm::INHERIT, format!("{}{}", settings.cluster, names::REPLY_SUFFIX));
    draft.put_topic(TEMPLATE_TOPIC, with_queues(settings.auto_create_queues, all));
    for (name, queues, perm) in [
        // Tools and the proxy find brokers through these two.
        (&*settings.cluster, 16, all),
        (&settings.broker_name, 1, all),
        (&reply_topic, 1, READ_WRITE),
        (names::TRACE_TOPIC, 1, READ_WRITE),
        (names::EXHAUSTED_TOPIC, 1, perm::READ),
    ] {
        if draft.topic(name).is_none() {
            draft.put_topic(name, with_queues(queues, perm));
        }
    }
}

pub fn ensure(draft: &mut Draft, name: &str, queues: u16) -> Result<(), Refusal> {
    if draft.topic(name).is_some() { Ok(()) } else { create(draft, name, with_queues(queues, READ_WRITE)) }
}

fn create(draft: &mut Draft, name: &str, settings: TopicSettings) -> Result<(), Refusal> {
    if draft.topic_count() >= MAX_TOPICS {
        refuse!(SYSTEM_ERROR, "the broker has reached its limit of {MAX_TOPICS} topics");
    }
    put(draft, name, settings)
}

fn put(draft: &mut Draft, name: &str, settings: TopicSettings) -> Result<(), Refusal> {
    let wanted = usize::from(settings.read_queues.max(settings.write_queues));
    if draft.queue_count() + wanted.saturating_sub(draft.topic(name).map_or(0, |topic| topic.queue_count()))
        > MAX_QUEUES
    {
        refuse!(SYSTEM_ERROR, "the broker would pass its limit of {MAX_QUEUES} queues");
    }
    draft.put_topic(name, settings);
    Ok(())
}

pub fn auto_create(
    draft: &mut Draft,
    controls: Controls,
    name: &str,
    template: &str,
    queues: i32,
) -> Result<(), Refusal> {
    if draft.topic(name).is_some() {
        return Ok(());
    }
    if !controls.creates_topics {
        refuse!(
            TOPIC_NOT_EXIST,
            "the topic {name} does not exist; create it, or turn the broker's autoCreateTopicEnable on"
        );
    }
    let template = draft
        .topic(template)
        .map(|topic| &topic.settings)
        .filter(|settings| settings.perm & perm::INHERIT != 0);
    let template = template.ok_or_else(|| Refusal::no_such_topic(name))?;
    let queues = queues.min(template.write_queues.into());
    if queues < 1 {
        refuse!(
            INVALID_PARAMETER,
            "cannot create the topic {name} with {queues} queues; set defaultTopicQueueNums"
        );
    }
    let settings = with_queues(queues as u16, template.perm & !perm::INHERIT);
    create(draft, name, settings)
}

pub fn update(
    draft: &mut Draft,
    name: &str,
    mut settings: TopicSettings,
    edits: &str,
    may_change: Result<(), Refusal>,
) -> Result<(), Refusal> {
    let current = draft.topic(name).map(|topic| &topic.settings);
    settings.attributes = current.map(|current| current.attributes.clone()).unwrap_or_default();
    edit_attributes(&mut settings.attributes, edits)?;
    let (read, write) = (settings.read_queues, settings.write_queues);
    match current {
        None => create(draft, name, settings)?,
        Some(current) if *current == settings => {}
        Some(_) => may_change.and_then(|()| put(draft, name, settings))?,
    }
    if write > read {
        tracing::warn!(
            "{name} has {write} write queues and {read} read queues, so messages in the rest will be stranded"
        );
    }
    Ok(())
}

/// Applies edits such as `+key=value,-key`.
fn edit_attributes(attributes: &mut BTreeMap<String, String>, edits: &str) -> Result<(), Refusal> {
    for edit in edits.split(',').filter(|edit| !edit.is_empty()) {
        match (edit.strip_prefix('+').and_then(|pair| pair.split_once('=')), edit.strip_prefix('-')) {
            (Some((key, value)), _) => attributes.insert(key.to_owned(), value.to_owned()),
            (_, Some(key)) => attributes.remove(key),
            _ => refuse!(INVALID_PARAMETER, "the attribute edit {edit:?} is neither +key=value nor -key"),
        };
    }
    if attributes.iter().map(|(key, value)| key.len() + value.len() + 2).sum::<usize>() > MAX_ATTRIBUTES_BYTES
    {
        refuse!(INVALID_PARAMETER, "a topic's attributes may take {MAX_ATTRIBUTES_BYTES} bytes");
    }
    Ok(())
}
