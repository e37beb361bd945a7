//! The web console, in a real browser, and against the requests that another site could have one make.

use base64::Engine;

use crate::support::browser::Browser;
use crate::support::*;

const HOSTILE: &str = "<script>document.title='ran'</script><img src=x onerror=alert(1)>&amp;\"'";

#[test]
fn an_operator_finds_who_is_behind_and_puts_it_right() {
    let (broker, browser) = (Broker::start_in(scratch(), &["--transaction-timeout", "1h"]), Browser::start());
    browser.open(&format!("http://{}/", broker.http));
    browser.expect("No group is behind.");
    for (section, if_empty) in [
        ("Topics", "No topics."),
        ("Groups", "No groups."),
        ("Transactions", "No transaction is open."),
        ("Shards", "Commit p99"),
    ] {
        browser.click(section);
        browser.expect(if_empty);
    }

    let (mut client, mut twin) = (broker.with_topic("orders", 2), broker.client());
    let properties = format!("KEYS\x01order-1\x02TAGS\x01<b>\x02{HOSTILE}\x01{HOSTILE}\x02");
    let sent: Vec<_> = [HOSTILE, "second", "third"]
        .map(|body| client.send(message("orders", 0, &properties), body).ok())
        .into();
    client.join(HOSTILE, "billing", "orders");
    twin.join(HOSTILE, "billing", "orders");
    client.commit("billing", "orders", 0, 1).ok();
    client.give_back("billing", "orders", &sent[1].fields["msgId"], -1);
    client.give_back("billing", "orders", &sent[2].fields["msgId"], 18);
    client.send_half("orders", 1, "half");

    browser.click("Overview");
    browser.expect("billing orders 2");
    browser.click("billing");
    browser.expect(&format!("{HOSTILE} 127.0.0.1:"));
    browser.expect("Conflict: two connections have the client id");
    browser.fill("from", "end");
    browser.click("Messages will be skipped or repeated");
    browser.click("Reset");
    browser.expect("The offsets are reset.");
    assert_eq!(client.committed("billing", "orders", 0), Some(3));
    browser.click("Pause");
    browser.expect("State paused");
    assert_eq!(
        client.pull(PullMessage { group: "billing", ..pull("orders", 0, 3) }).code,
        response::NO_PERMISSION
    );

    browser.click("Retries");
    browser.expect("billing 1 0 1");
    browser.click("billing");
    browser.expect("orders 1 third");
    browser.click("Resend");
    browser.expect("in the group's retry topic again");
    assert_eq!(client.pull(pull("%RETRY%billing", 0, 0)).bodies(), ["second"]);

    browser.click("Transactions");
    browser.expect("orders producers half");
    browser.click_at("//tbody//a");
    browser.click("Deliver it");
    browser.click("Commit");
    browser.expect("The transaction is committed.");
    assert_eq!(client.pull(pull("orders", 1, 0)).bodies(), ["half"]);

    let by_offset_id = [("id", &*sent[1].fields["msgId"])];
    let searches: [(&[(&str, &str)], &str); 4] = [
        (&by_offset_id, "0 1 <b> order-1 second"),
        (&[("topic", "orders"), ("id", "half")], "1 0 half half"),
        (&[("topic", "orders"), ("from", "1h")], "0 2 <b> order-1 third"),
        (&[("topic", "orders"), ("queue", "0"), ("from", "0")], HOSTILE),
    ];
    for (fields, found) in searches {
        browser.open(&format!("http://{}/messages", broker.http));
        fields.iter().for_each(|(name, value)| browser.fill(name, value));
        browser.click("Find");
        browser.expect(found);
    }
    browser.click_at("//tbody//a");
    browser.expect(&format!("{HOSTILE} {HOSTILE}"));
    assert_eq!(browser.evaluate("document.querySelector('pre').textContent"), HOSTILE);
    assert_eq!(browser.evaluate("document.querySelectorAll('script, img, b').length"), 0);
    assert_eq!(browser.evaluate("getComputedStyle(document.querySelector('nav')).display"), "flex");

    browser.click("Controls");
    browser.click("read-only");
    browser.click("Set");
    browser.expect("The broker's permission is read-only.");
    assert_eq!(client.send(message("orders", 0, ""), "x").code, response::NO_PERMISSION);
}

#[test]
fn another_site_can_neither_change_nor_read_anything() {
    let broker = Broker::start();
    let post = |headers: &[(&str, &str)]| {
        http::request(&broker.http, "POST /controls", headers, "key=brokerPermission&value=4").status
    };
    let ours = format!("http://{}", broker.http);
    let rebound = [("Host", "evil.example:5557"), ("Origin", "http://evil.example:5557")];
    let forged: [&[(&str, &str)]; 6] = [
        &[],
        &[("Origin", "http://evil.example")],
        &[("Origin", "null")],
        &[("Origin", "http://127.0.0.1:1")],
        &[("Origin", &ours), ("Sec-Fetch-Site", "same-site")],
        &rebound,
    ];
    assert_eq!(forged.map(post), [403; 6]);
    assert_eq!(http::get(&broker.http, "/controls?key=brokerPermission&value=4").status, 200);
    broker.client().send(message("t", 0, ""), "still writable").ok();

    let page = http::request(&broker.http, "GET /messages?topic=t", &rebound, "");
    assert!(page.status == 403 && page.body.contains("--advertise"), "{page:?}");
    assert!(page.headers["content-security-policy"].contains("frame-ancestors 'none'"));
    assert_eq!(http::request(&broker.http, "GET /metrics", &rebound, "").status, 200);
    assert_eq!(post(&[("Origin", &ours)]), 303);
}

#[test]
fn a_user_sees_and_changes_only_what_remoting_would_allow() {
    let (_secrets, broker) = security::secured(&[]);
    let mut root = security::signed(&broker.broker, "root");
    root.send(message("shop-orders", 0, ""), "ours").ok();
    let secret = root.send(message("salaries", 0, ""), "theirs").ok();
    root.join("c", "payroll", "salaries");
    let ask = |user: &str, target: &str, form: &str| {
        let basic = format!(
            "Basic {}",
            base64::engine::general_purpose::STANDARD.encode(format!("{user}:{user}-secret"))
        );
        http::request(
            &broker.http,
            target,
            &[("Authorization", &basic), ("Sec-Fetch-Site", "same-origin")],
            form,
        )
    };
    for path in ["/", "/topics?all=on", "/groups", "/retries", "/metrics"] {
        let [shop, root] = ["shop", "root"].map(|user| ask(user, &format!("GET {path}"), "").body);
        let shows_theirs = |page: &str| page.contains("salaries") || page.contains("payroll");
        assert!(shows_theirs(&root) && !shows_theirs(&shop), "{path}: {shop}");
    }
    let by_id = format!("/message?id={}", secret.fields["msgId"]);
    for path in [
        "/topic?topic=salaries",
        "/messages?topic=salaries",
        "/group?group=payroll",
        "/retries?group=payroll",
        &by_id,
    ] {
        assert_eq!(
            ["shop", "root"].map(|user| ask(user, &format!("GET {path}"), "").status),
            [403, 200],
            "{path}"
        );
    }
    assert!(ask("shop", "GET /messages?topic=shop-orders", "").body.contains("ours"));
    let change = |user| ask(user, "POST /topic/permission", "topic=shop-orders&value=read-only").status;
    assert_eq!(["nobody", "shop", "root"].map(change), [401, 403, 303]);
    eventually("the change is logged", || {
        broker.log().lines().any(|line| line.contains("perm: 4") && line.contains("by=root@127.0.0.1:"))
    });

    let mut shop = security::signed(&broker.broker, "shop");
    let topics = String::from_utf8(shop.ask(request::GET_ALL_TOPIC_CONFIG, &(), &[]).ok().body).unwrap();
    assert!(topics.contains("shop-orders") && !topics.contains("salaries"), "{topics}");
    use request::*;
    let fields = [
        ("topic", "salaries"),
        ("consumerGroup", "payroll"),
        ("clientId", "c"),
        ("producerGroup", "p"),
        ("msgId", &*secret.fields["msgId"]),
    ];
    for code in [
        GET_TOPIC_STATS_INFO,
        GET_TOPIC_CONFIG,
        QUERY_TOPIC_CONSUME_BY_WHO,
        GET_CONSUME_STATS,
        GET_CONSUMER_CONNECTION_LIST,
        GET_CONSUMER_RUNNING_INFO,
        CONSUME_MESSAGE_DIRECTLY,
        GET_ALL_PRODUCER_INFO,
        GET_BROKER_CONFIG,
        UPDATE_BROKER_CONFIG,
        RESUME_CHECK_HALF_MESSAGE,
        AUTH_LIST_USER,
    ] {
        assert_eq!(shop.ask(code, &fields, b"brokerPermission=4").code, response::NO_PERMISSION, "{code}");
    }
    assert_eq!(
        root.ask(AUTH_LIST_USER, &(), &[]).json()[1],
        serde_json::json!({ "username": "root", "userType": "Super", "userStatus": "enable" })
    );
}
