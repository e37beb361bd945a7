//! `hypergol message send`.

use std::ffi::OsString;
use std::io::{self, BufRead, Write};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, ensure};
use hypergol_bench::{OutputFormat, Remote};
use hypergol_remoting::code::request;
use hypergol_remoting::fields::ShortKeys;
use hypergol_remoting::headers::{SendMessage, SendReply, TEMPLATE_TOPIC};
use hypergol_remoting::properties;
use hypergol_shards::uring::wall_ms;

/// What stock producers ask for when their send creates the topic.
const NEW_TOPIC_QUEUES: u32 = 4;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The topic, which is created if the broker allows that
    topic: String,
    /// The message [default: each line of standard input that is not empty]
    body: Option<OsString>,
    #[arg(long)]
    tag: Option<String>,
    /// A key to find the message by; may be repeated
    #[arg(long = "key", value_name = "KEY")]
    keys: Vec<String>,
    /// A property; may be repeated
    #[arg(short, long = "property", value_name = "NAME=VALUE")]
    properties: Vec<String>,
    /// The queue [default: any, and the same for every line]
    #[arg(long, value_name = "ID")]
    queue: Option<u16>,
    #[command(flatten)]
    remote: Remote,
}

impl Args {
    fn encoded_properties(&self) -> anyhow::Result<Vec<u8>> {
        let keys = Some(self.keys.join(" ")).filter(|keys| !keys.is_empty());
        let mut pairs = Vec::new();
        pairs.extend(self.tag.as_ref().map(|tag| (properties::TAGS, tag.as_bytes())));
        pairs.extend(keys.as_ref().map(|keys| (properties::KEYS, keys.as_bytes())));
        for property in &self.properties {
            let (name, value) =
                property.split_once('=').with_context(|| format!("--property {property:?} lacks its ="))?;
            pairs.push((name.as_bytes(), value.as_bytes()));
        }
        let mut encoded = Vec::new();
        for (name, value) in pairs {
            ensure!(
                properties::is_encodable(name) && properties::is_encodable(value),
                "tags, keys and properties cannot be empty, or hold the bytes 1 and 2"
            );
            properties::put(&mut encoded, name, value);
        }
        Ok(encoded)
    }
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let common_properties = args.encoded_properties()?;
    let mut namesrv = args.remote.namesrv()?;
    let mut shares = namesrv.route(&args.topic)?;
    if shares.is_empty() {
        shares = namesrv.route(TEMPLATE_TOPIC)?;
        ensure!(
            !shares.is_empty(),
            "the topic {} does not exist, and no broker has autoCreateTopicEnable on; use hypergol topic create",
            args.topic
        );
        shares.iter_mut().for_each(|share| share.writable = share.writable.min(NEW_TOPIC_QUEUES));
    }
    shares.retain(|share| share.writable > 0);
    let share = fastrand::choice(shares).with_context(|| {
        format!("the topic {} is not writable; see its permission, and the broker's", args.topic)
    })?;
    let queue_id = args.queue.map_or_else(|| fastrand::u32(..share.writable) as i32, i32::from);
    let mut broker = args.remote.connect(&share.address)?;

    let mut send = |body: &[u8]| {
        let (mut encoded, id) = (common_properties.clone(), format!("{:032X}", fastrand::u128(..)));
        properties::put(&mut encoded, properties::UNIQ_KEY, id.as_bytes());
        let fields = ShortKeys(SendMessage {
            producer_group: Some(b"hypergol-cli"),
            topic: &args.topic,
            default_topic: Some(TEMPLATE_TOPIC.as_bytes()),
            default_topic_queues: Some(NEW_TOPIC_QUEUES as i32),
            queue_id,
            born_ms: wall_ms(),
            properties: Some(&encoded),
            ..SendMessage::default()
        });
        let reply: SendReply<'_> = broker.call(request::SEND_MESSAGE_V2, &fields, body)?.fields()?;
        let (queue, offset, offset_id) =
            (reply.queue_id, reply.queue_offset, String::from_utf8_lossy(reply.msg_id));
        let line = match args.remote.format {
            OutputFormat::Table => {
                format!("sent to {} queue {queue} at offset {offset}, id {id}", args.topic)
            }
            OutputFormat::Json => serde_json::json!({
                "topic": args.topic, "broker": share.broker_name, "queue": queue, "offset": offset,
                "id": id, "offset_id": offset_id,
            })
            .to_string(),
        };
        anyhow::Ok(writeln!(io::stdout(), "{line}")?)
    };
    if let Some(body) = &args.body {
        return send(body.as_bytes());
    }
    for line in io::stdin().lock().split(b'\n') {
        let line = line?;
        let body = line.strip_suffix(b"\r").unwrap_or(&line);
        if !body.is_empty() {
            send(body)?;
        }
    }
    Ok(())
}
