//! What `serve` prints, and what stops it from starting.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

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

    let (mut http, mut page) =
        (TcpStream::connect(banner_value(&broker.banner, "http")).unwrap(), String::new());
    http.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").unwrap();
    http.read_to_string(&mut page).unwrap();
    assert!(page.starts_with("HTTP/1.0 200"), "{page}");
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
