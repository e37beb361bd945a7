//! What `serve` prints, and what stops it from starting.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::*;

#[test]
fn it_says_where_it_is_and_serves_each_port() {
    let broker = Broker::start();
    assert_eq!(banner_value(&broker.banner, "cores"), cores(2));
    assert_eq!(banner_value(&broker.banner, "flush"), "sync");
    assert_eq!(
        banner_value(&broker.banner, "data"),
        broker.data.path().canonicalize().unwrap().to_str().unwrap()
    );

    let port: u16 = broker.broker.strip_prefix("127.0.0.1:").unwrap().parse().unwrap();
    Client::connect(&format!("127.0.0.1:{}", port - 2)).unwrap().send(message("by-vip", 0, ""), "x").ok();
    assert_eq!(broker.client().read_queue("by-vip", 0)[0].origin.store_host.to_string(), broker.broker);

    assert_eq!(["/healthz", "/readyz"].map(|path| http::get(&broker.http, path).status), [200; 2]);
}

#[test]
fn routes_and_records_name_the_advertised_address() {
    let broker = Broker::start_in(scratch(), &["--advertise", "localhost:7"]);
    broker.client().send(message("t", 0, ""), "x").ok();
    assert_eq!(broker.namesrv_client().route("t").unwrap()[0].address, "localhost:7");
    assert_eq!(broker.client().read_queue("t", 0)[0].origin.store_host.to_string(), "127.0.0.1:7");
}

#[test]
fn each_obstacle_is_named_with_its_fix() {
    let (broker, data) = (Broker::start(), scratch());
    let expect = |folder: &std::path::Path, flags: &[&str], fix: &str| {
        let error = error_of(&mut serve(folder, flags));
        assert!(error.contains(fix), "{error}");
    };
    expect(broker.data.path(), &[], "another hypergol is using");

    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    for flag in ["--port", "--namesrv-port", "--http-port"] {
        let port = busy.local_addr().unwrap().port().to_string();
        expect(
            data.path(),
            &[flag, &port],
            &format!("127.0.0.1:{port}; stop what is using it, or give another {flag}"),
        );
    }
    std::fs::write(data.path().join("file"), "").unwrap();
    expect(&data.path().join("file"), &[], "give --data a folder that this user can write");
    expect(&data.path().join("file/below"), &[], "give --data a folder that this user can write");
    expect(data.path(), &["--cores", "4000"], "may only run on");
    expect(data.path(), &["--memory", "1MiB"], "too little for 2 cores");

    let data = broker.stop();
    std::fs::remove_dir_all(data.path().join("shard-001")).unwrap();
    expect(data.path(), &[], "shard-001 is missing");
}

#[test]
fn a_refused_io_uring_names_docker_and_the_sysctl() {
    const IO_URING_SETUP: i64 = 425;
    let deny = SeccompAction::Errno(rustix::io::Errno::PERM.raw_os_error() as u32);
    let filter = SeccompFilter::new(
        [(IO_URING_SETUP, vec![])].into(),
        SeccompAction::Allow,
        deny,
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    // A filter binds its thread and that thread's children, as Docker's does a container.
    let confined = std::thread::spawn(move || {
        seccompiler::apply_filter(&program).unwrap();
        error_of(&mut serve(scratch().path(), &[]))
    });
    let error = confined.join().unwrap();
    assert!(error.contains("seccomp") && error.contains("kernel.io_uring_disabled"), "{error}");
}

/// Any call that the profile lacks kills the broker.
#[test]
fn the_containers_seccomp_profile_allows_all_that_the_broker_does() {
    let profile: serde_json::Value = serde_json::from_str(include_str!("../../tuning/seccomp.json")).unwrap();
    let compile = |names: &[&serde_json::Value]| {
        let rules: Vec<_> = names.iter().map(|name| serde_json::json!({ "syscall": name })).collect();
        let filter = serde_json::json!({ "all": { "mismatch_action": "kill_process", "match_action": "allow", "filter": rules } });
        seccompiler::compile_from_json(
            filter.to_string().as_bytes(),
            std::env::consts::ARCH.try_into().unwrap(),
        )
    };
    // Docker too passes over the names of other architectures.
    let names =
        profile["syscalls"].as_array().unwrap().iter().flat_map(|group| group["names"].as_array().unwrap());
    let program = compile(&names.filter(|&name| compile(&[name]).is_ok()).collect::<Vec<_>>())
        .unwrap()
        .remove("all")
        .unwrap();
    let confine = |mut command: std::process::Command| {
        let program = program.clone();
        // SAFETY: applying a filter makes two system calls, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || {
                seccompiler::apply_filter(&program).map_err(|_| std::io::ErrorKind::Other.into())
            })
        };
        command
    };

    let (data, backup, restored) = (scratch(), scratch(), scratch());
    let flags =
        ["--segment-size", "16MiB", "--retention", "1s", "--advertise", "localhost", "-n", "localhost:1"];
    let broker = Broker::launch(&mut confine(serve(data.path(), &flags)), data);
    stdout_of(&mut broker.command("bench --size 4KiB --warmup 0s --duration 1s --consume live"));
    stdout_of(&mut confine(broker.command("cluster status")));
    assert_eq!(["/", "/metrics", "/shards"].map(|path| http::get(&broker.http, path).status), [200; 3]);
    for (verb, data) in [("backup", &broker.data), ("restore", &restored)] {
        stdout_of(confine(hypergol(&["store", verb])).arg(backup.path()).arg("--data").arg(data.path()));
    }
    broker.stop();
}
