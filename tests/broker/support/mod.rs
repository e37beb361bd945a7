mod broker;
pub mod java;
mod wire;

use std::process::{Child, Command};
use std::time::{Duration, Instant};

pub use hypergol_remoting::client::Client;
pub use hypergol_remoting::code::{request, response};
pub use hypergol_remoting::headers::*;

pub use self::broker::*;
pub use self::wire::*;

/// Where a broker is, be it ours or Apache's.
#[derive(Debug, Clone)]
pub struct Endpoints {
    pub namesrv: String,
    pub broker: String,
    pub is_java: bool,
}

impl Endpoints {
    pub fn client(&self) -> Client {
        Client::connect(&self.broker).unwrap()
    }

    pub fn namesrv_client(&self) -> Client {
        Client::connect(&self.namesrv).unwrap()
    }

    /// A client, once the topic exists and has its route.
    pub fn with_topic(&self, topic: &str, queues: u16) -> Client {
        let (mut client, mut namesrv) = (self.client(), self.namesrv_client());
        client.create_topic(topic, queues).unwrap();
        eventually("the topic has a route", || !namesrv.route(topic).unwrap().is_empty());
        client
    }
}

/// A child that does not outlive its test.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Waits for a condition. The limit only ends a hung test; it measures nothing.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let limit = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < limit, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output =
        command.output().unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{:?} failed:\n{stdout}\n{stderr}", command.get_program());
    stdout.into_owned()
}

#[track_caller]
pub fn error_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?} ended with {output:?}");
    String::from_utf8(output.stderr).unwrap()
}
