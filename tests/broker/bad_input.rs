//! Input that no stock client sends.

use std::io::{Read, Write};
use std::net::Shutdown;

use hypergol_remoting::{Format, Head, batch};

use crate::support::*;

fn frame(head: Head, body: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    head.encode(&mut frame, &message("t", 0, ""), body);
    frame
}

fn send_head() -> Head {
    Head::request(Format::Json, request::SEND_MESSAGE, 1)
}

#[test]
fn a_malformed_frame_closes_its_own_connection_after_the_replies_that_are_due() {
    let broker = Broker::start();
    let mut bystander = broker.with_topic("t", 1);
    let garbage: [&[u8]; 6] = [
        b"GET / HTTP/1.1\r\n\r\n",
        &[1, 0, 0, 0],
        &[0, 0, 0, 0],
        &[0, 0, 0, 5, 0, 0, 0, 9, b'{'],
        &[0, 0, 0, 6, 0, 0, 0, 2, b'{', b'x'],
        &[0, 0, 0, 6, 1, 0, 0, 2, 0, 10],
    ];
    for (bytes, count) in garbage.into_iter().zip(1..) {
        let mut client = broker.client();
        let good = frame(send_head(), b"good");
        client.socket().write_all(&[&good, bytes].concat()).unwrap();
        assert_eq!(client.receive().unwrap().head.code, response::SUCCESS);
        assert_eq!(client.socket().read(&mut [0]).unwrap(), 0);
        assert_eq!(bystander.max_offset("t", 0).unwrap(), count);
    }
}

#[test]
fn frames_may_arrive_in_any_pieces_and_a_half_closed_peer_gets_its_replies() {
    let broker = Broker::start();
    let (mut client, mut rng) = (broker.with_topic("t", 1), fastrand::Rng::with_seed(1));
    let bodies: Vec<Vec<u8>> =
        (0..200).map(|_| vec![rng.u8(..); 1 + (rng.usize(..1 << 20) >> rng.u32(..20))]).collect();
    let stream: Vec<u8> = bodies.iter().flat_map(|body| frame(send_head(), body)).collect();
    let mut rest = &stream[..];
    while !rest.is_empty() {
        let piece = rest.split_off(..rest.len().min(1 << rng.u32(..17))).unwrap();
        client.socket().write_all(piece).unwrap();
    }
    client.socket().write_all(&frame(send_head(), b"unfinished")[..50]).unwrap();
    client.socket().shutdown(Shutdown::Write).unwrap();
    assert!(bodies.iter().all(|_| client.receive().unwrap().head.code == response::SUCCESS));
    assert!(broker.client().read_queue("t", 0).into_iter().map(|message| message.body).eq(bodies));
}

#[test]
fn a_bad_batch_stores_none_of_its_messages() {
    let broker = Broker::start();
    let (mut client, mut good) = (broker.with_topic("t", 1), Vec::new());
    batch::Entry { flag: 0, body: b"x", properties: b"" }.encode(&mut good);
    let mut with_empty = good.clone();
    batch::Entry { flag: 0, body: b"", properties: b"" }.encode(&mut with_empty);
    for (body, code, cause) in [
        (good.repeat(2)[..30].to_vec(), response::MESSAGE_ILLEGAL, "message 1 of the batch is malformed"),
        (with_empty, response::SYSTEM_ERROR, "body is empty"),
        (good.repeat(150_000), response::MESSAGE_ILLEGAL, "send smaller ones"),
    ] {
        let reply = client.send(SendMessage { batch: true, ..message("t", 0, "") }, body);
        assert!(reply.code == code && reply.remark.contains(cause), "{reply:?}");
    }
    assert_eq!(client.send(message("t", 0, ""), "first").number("queueOffset"), 0);
}

#[test]
fn missing_fields_and_bad_bodies_get_errors_and_oneway_requests_get_nothing() {
    let broker = Broker::start();
    let mut client = broker.with_topic("t", 1);
    assert_eq!(
        client.ask(request::SEND_MESSAGE, &[("topic", "t")], b"x").remark,
        "the header field queueId is missing"
    );
    assert!(client.ask(request::HEART_BEAT, &(), &[b'['; 100_000]).remark.contains("body is not valid"));
    assert!(
        client.ask(request::HEART_BEAT, &(), &heartbeat("c", "a group", "t", "*")).remark.contains("has ' '")
    );
    assert_eq!(
        client.pull(PullMessage { group: "", ..pull("t", 0, 0) }).code,
        response::SUBSCRIPTION_GROUP_NOT_EXIST
    );
    client.pull(pull("t", 0, 0));
    assert_eq!(
        [(0, -1), (1, 0)].map(|(queue_id, offset)| client.commit("readers", "t", queue_id, offset).code),
        [29, 29]
    );

    for (head, body) in
        [(send_head(), &b""[..]), (Head { code: 9999, ..send_head() }, b""), (send_head(), b"quiet")]
    {
        client.socket().write_all(&frame(head.oneway(), body)).unwrap();
    }
    let opaque = client.start(request::SEND_MESSAGE, &message("t", 0, ""), b"loud").unwrap();
    let reply = client.receive().unwrap();
    assert_eq!((reply.head.opaque, Reply::from(reply).number("queueOffset")), (opaque, 1));
}
