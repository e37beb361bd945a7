//! A small blocking client, for tools and tests. It works with any remoting broker.

use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;

use serde::de::DeserializeOwned;

use crate::bodies::{ClusterInfo, MASTER_ID, TopicRoute};
use crate::code::{request, response};
use crate::dial::{Dialer, Stream};
use crate::fields::{FieldError, ToFields};
use crate::frame::{Command, Decoder, Format, FrameError, Head, frame_len};
use crate::headers::{OfQueue, OfTopic, OffsetReply, TEMPLATE_TOPIC, UpdateTopic, perm};
use crate::lenient;
use crate::signature::Credentials;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot connect to {address}; is the broker running there?")]
    Connect { address: String, source: io::Error },
    #[error("the connection failed")]
    Io(#[from] io::Error),
    #[error("the reply is not a remoting frame")]
    Frame(#[from] FrameError),
    #[error("the reply is incomplete")]
    Field(#[from] FieldError),
    #[error("the reply's body is not the expected JSON")]
    Body(#[from] serde_json::Error),
    #[error("refused with code {code}: {remark}")]
    Refused { code: i32, remark: String },
}

impl ClientError {
    pub fn has_code(&self, wanted: i32) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == wanted)
    }

    pub fn refused(reply: &Command<'_>) -> Self {
        Self::Refused { code: reply.head.code, remark: reply.remark().into_owned() }
    }
}

/// One broker's share of a topic.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BrokerQueues {
    pub broker_name: String,
    pub address: String,
    pub readable: u32,
    pub writable: u32,
}

#[derive(Debug)]
pub struct Client {
    pub format: Format,
    pub credentials: Option<Credentials>,
    stream: BufReader<Stream>,
    last_opaque: i32,
    frame: Vec<u8>,
    decoder: Decoder,
}

impl Client {
    pub fn connect(address: &str) -> Result<Self, ClientError> {
        Self::connect_with(&Dialer::default(), address)
    }

    /// Takes the first that answers, of addresses that are joined by semicolons.
    pub fn connect_with(dialer: &Dialer, addresses: &str) -> Result<Self, ClientError> {
        let mut rest = addresses.trim_end_matches(';').split(';').map(str::trim);
        let first = dialer.dial(rest.next().unwrap_or_default());
        let stream = BufReader::new(rest.fold(first, |dialed, next| dialed.or_else(|_| dialer.dial(next)))?);
        Ok(Self {
            format: Format::Json,
            credentials: dialer.credentials.clone(),
            stream,
            last_opaque: 0,
            frame: Vec::new(),
            decoder: Decoder::default(),
        })
    }

    pub fn socket(&self) -> &TcpStream {
        self.stream.get_ref().socket()
    }

    /// Sends a request without waiting, and returns the `opaque` that its reply will carry.
    pub fn start(&mut self, code: i32, fields: &impl ToFields, body: &[u8]) -> Result<i32, ClientError> {
        self.last_opaque = self.last_opaque.wrapping_add(1);
        self.frame.clear();
        Head::request(self.format, code, self.last_opaque).encode(&mut self.frame, fields, body);
        if let Some(credentials) = &self.credentials {
            self.frame = credentials.sign(&self.frame)?;
        }
        self.stream.get_mut().write_all(&self.frame)?;
        self.stream.get_mut().flush()?;
        Ok(self.last_opaque)
    }

    /// The next frame, which may be a request from the broker.
    pub fn receive(&mut self) -> Result<Command<'_>, ClientError> {
        self.receive_where(|_| true)
    }

    fn receive_where(&mut self, wanted: impl Fn(Head) -> bool) -> Result<Command<'_>, ClientError> {
        loop {
            self.frame.resize(4, 0);
            self.stream.read_exact(&mut self.frame)?;
            self.frame.resize(frame_len(&self.frame)?.expect("four bytes give the length"), 0);
            self.stream.read_exact(&mut self.frame[4..])?;
            if wanted(self.decoder.decode(&self.frame)?.head) {
                return Ok(self.decoder.decode(&self.frame)?);
            }
        }
    }

    /// Sends a request and waits for its reply, whatever the code. Other frames are dropped.
    pub fn exchange(
        &mut self,
        code: i32,
        fields: &impl ToFields,
        body: &[u8],
    ) -> Result<Command<'_>, ClientError> {
        let opaque = self.start(code, fields, body)?;
        self.receive_where(|head| head.is_response() && head.opaque == opaque)
    }

    /// As [`Self::exchange`], but any code other than success is an error.
    pub fn call(
        &mut self,
        code: i32,
        fields: &impl ToFields,
        body: &[u8],
    ) -> Result<Command<'_>, ClientError> {
        let reply = self.exchange(code, fields, body)?;
        if reply.head.code == response::SUCCESS { Ok(reply) } else { Err(ClientError::refused(&reply)) }
    }

    /// As [`Self::call`], for a request that has no body and is answered with JSON.
    pub fn fetch<T: DeserializeOwned>(
        &mut self,
        code: i32,
        fields: &impl ToFields,
    ) -> Result<T, ClientError> {
        Ok(lenient::from_slice(self.call(code, fields, &[])?.body)?)
    }

    /// Asks a name server which masters hold `topic`. The list is empty if it knows no such topic.
    pub fn route(&mut self, topic: &str) -> Result<Vec<BrokerQueues>, ClientError> {
        let route: TopicRoute = match self.fetch(request::GET_ROUTEINFO_BY_TOPIC, &OfTopic { topic }) {
            Err(ClientError::Refused { code: response::TOPIC_NOT_EXIST, .. }) => return Ok(Vec::new()),
            route => route?,
        };
        let shares = route.queue_datas.into_iter().filter_map(|queues| {
            let broker = route.broker_datas.iter().find(|broker| broker.broker_name == queues.broker_name)?;
            let if_permitted = |bit: u8, count: u32| if queues.perm & bit == 0 { 0 } else { count };
            Some(BrokerQueues {
                address: broker.broker_addrs.get(&MASTER_ID)?.clone(),
                readable: if_permitted(perm::READ, queues.read_queue_nums),
                writable: if_permitted(perm::WRITE, queues.write_queue_nums),
                broker_name: queues.broker_name,
            })
        });
        Ok(shares.collect())
    }

    /// Asks a name server for the address of every master, in the order of their names.
    pub fn masters(&mut self) -> Result<Vec<String>, ClientError> {
        let info: ClusterInfo = self.fetch(request::GET_BROKER_CLUSTER_INFO, &())?;
        Ok(info
            .broker_addr_table
            .into_values()
            .filter_map(|mut broker| broker.broker_addrs.remove(&MASTER_ID))
            .collect())
    }

    /// Creates a readable and writable topic on a broker, or changes its queue count.
    pub fn create_topic(&mut self, topic: &str, queues: u16) -> Result<(), ClientError> {
        let fields = UpdateTopic {
            topic,
            default_topic: Some(TEMPLATE_TOPIC),
            read_queues: queues.into(),
            write_queues: queues.into(),
            perm: (perm::READ | perm::WRITE).into(),
            filter_type: Some("SINGLE_TAG"),
            ..UpdateTopic::default()
        };
        self.call(request::UPDATE_AND_CREATE_TOPIC, &fields, &[]).map(drop)
    }

    /// Deletes a topic and its messages from a broker.
    pub fn delete_topic(&mut self, topic: &str) -> Result<(), ClientError> {
        self.call(request::DELETE_TOPIC_IN_BROKER, &OfTopic { topic }, &[]).map(drop)
    }

    /// The offset of a queue's oldest message.
    pub fn min_offset(&mut self, topic: &str, queue_id: i32) -> Result<i64, ClientError> {
        self.offset(request::GET_MIN_OFFSET, &OfQueue { topic, queue_id })
    }

    /// The offset that a queue's next message will get.
    pub fn max_offset(&mut self, topic: &str, queue_id: i32) -> Result<i64, ClientError> {
        self.offset(request::GET_MAX_OFFSET, &OfQueue { topic, queue_id })
    }

    /// Makes any request that is answered with an offset.
    pub fn offset(&mut self, code: i32, fields: &impl ToFields) -> Result<i64, ClientError> {
        Ok(self.call(code, fields, &[])?.fields::<OffsetReply>()?.offset)
    }
}
