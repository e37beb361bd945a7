//! The rules by which topics and groups come to be.

use std::collections::BTreeMap;

use hypergol_remoting::code::response;
use hypergol_remoting::headers::{TEMPLATE_TOPIC, perm};
use hypergol_shards::catalog::{Draft, TopicSettings};

use crate::names;
use crate::refusal::{Refusal, refuse};
use crate::server::settings::Settings;

const MAX_TOPICS: usize = 200_000;
const MAX_GROUPS: usize = 100_000;
const MAX_ATTRIBUTES_BYTES: usize = 4096;
const READ_WRITE: u8 = perm::READ | perm::WRITE;

fn with_queues(queues: u16, perm: u8) -> TopicSettings {
    TopicSettings { read_queues: queues, write_queues: queues, perm, ..TopicSettings::default() }
}

pub fn ensure_built_in(draft: &mut Draft, settings: &Settings) {
    // Tools and the proxy find brokers through the topics named after the cluster and the broker.
    for (name, queues) in [(TEMPLATE_TOPIC, 8), (&settings.cluster, 16), (&settings.broker_name, 1)] {
        if draft.topic(name).is_none() {
            draft.put_topic(name, with_queues(queues, READ_WRITE | perm::INHERIT));
        }
    }
}

fn create(draft: &mut Draft, name: &str, settings: TopicSettings) -> Result<(), Refusal> {
    if draft.topic_count() >= MAX_TOPICS {
        refuse!(SYSTEM_ERROR, "the broker has reached its limit of {MAX_TOPICS} topics");
    }
    draft.put_topic(name, settings);
    Ok(())
}

pub fn auto_create(draft: &mut Draft, name: &str, template: &str, queues: i32) -> Result<(), Refusal> {
    if draft.topic(name).is_some() {
        return Ok(());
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
    may_change: bool,
) -> Result<(), Refusal> {
    let current = draft.topic(name).map(|topic| &topic.settings);
    settings.attributes = current.map(|current| current.attributes.clone()).unwrap_or_default();
    edit_attributes(&mut settings.attributes, edits)?;
    match current {
        None => create(draft, name, settings)?,
        Some(current) if may_change || *current == settings => draft.put_topic(name, settings),
        Some(_) => refuse!(
            NO_PERMISSION,
            "topics can be changed only from the broker's machine, unless it runs with --allow-remote-admin"
        ),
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

pub fn ensure_group(draft: &mut Draft, name: &str) -> Result<(), Refusal> {
    if draft.group(name).is_none() {
        names::check_group(name)
            .map_err(|bad| Refusal { code: response::SUBSCRIPTION_GROUP_NOT_EXIST, ..bad })?;
        if draft.group_count() >= MAX_GROUPS {
            refuse!(SUBSCRIPTION_GROUP_NOT_EXIST, "the broker has reached its limit of {MAX_GROUPS} groups");
        }
        draft.ensure_group(name);
    }
    Ok(())
}

/// Push consumers subscribe to their retry topic from the start, and tools find a group by its route.
pub fn ensure_group_and_retry_topic(draft: &mut Draft, group: &str) -> Result<(), Refusal> {
    ensure_group(draft, group)?;
    let retry_topic = names::retry_topic(group);
    if draft.topic(&retry_topic).is_none() {
        create(draft, &retry_topic, with_queues(1, READ_WRITE))?;
    }
    Ok(())
}
