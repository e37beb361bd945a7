//! Running Apache's broker and clients, which Maven fetches.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::{Client, Endpoints, Process, eventually, scratch, stdout_of};

pub fn source(path: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/java", path].iter().collect()
}

pub fn classpath(project: &str, version: &str) -> String {
    stdout_of(Command::new(source("classpath.sh")).args([project, version]))
}

/// A JVM that starts quickly and keeps its logs and offsets in `home`.
pub fn jvm(home: &TempDir, classpath: &str) -> Command {
    let mut command = Command::new("java");
    command.args(["-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", classpath]);
    command.arg(format!("-Duser.home={}", home.path().display()));
    command
}

/// A free port with a free VIP port. It is below the kernel's own range, so nothing takes it meanwhile.
fn free_port() -> u16 {
    let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
    std::iter::repeat_with(|| fastrand::u16(3000..8000) * 4)
        .find(|&port| is_free(port) && is_free(port - 2))
        .unwrap()
}

pub struct JavaBroker {
    pub at: Endpoints,
    _processes: [Process; 2],
    _folder: TempDir,
}

impl JavaBroker {
    pub fn start() -> Self {
        classpath("broker", "5.5.1");
        let (folder, namesrv_port, port) = (scratch(), free_port().to_string(), free_port().to_string());
        let launch = |role: &str, rest: &[&str]| {
            let log = folder.path().join(role);
            let mut command = Command::new(source("rocketmq.sh"));
            command
                .arg(role)
                .arg(folder.path())
                .arg(&namesrv_port)
                .args(rest)
                .stdout(File::create(&log).unwrap());
            let mut process = Process(command.spawn().unwrap());
            eventually("Apache's server has started", || {
                let log = fs::read_to_string(&log).unwrap();
                assert!(process.0.try_wait().unwrap().is_none(), "Apache's {role} ended: {log}");
                log.contains("boot success")
            });
            process
        };
        let processes =
            [launch("namesrv", &[]), launch("broker", &[&port, "mappedFileSizeCommitLog=67108864"])];
        let at = Endpoints {
            namesrv: format!("127.0.0.1:{namesrv_port}"),
            broker: format!("127.0.0.1:{port}"),
            is_java: true,
        };
        eventually("the broker has registered", || {
            Client::connect(&at.namesrv).unwrap().masters().unwrap().len() == 1
        });
        Self { at, _processes: processes, _folder: folder }
    }
}
