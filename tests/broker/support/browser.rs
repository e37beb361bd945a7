//! Headless Chromium, through WebDriver.

use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

pub struct Browser {
    driver_address: String,
    session: String,
    _driver: Process,
    _profile: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let (port, profile) = (free_port(), scratch());
        let driver = Command::new("chromedriver").arg(format!("--port={port}")).stdout(Stdio::null()).spawn();
        let (driver, driver_address) =
            (Process(driver.expect("the tests need chromedriver")), format!("127.0.0.1:{port}"));
        eventually("ChromeDriver listens", || TcpStream::connect(&driver_address).is_ok());
        let mut args = vec![format!("--user-data-dir={}", profile.path().display())];
        let quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync --disable-dev-shm-usage";
        args.extend(
            quiet
                .split(' ')
                .chain(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
                .map(String::from),
        );
        let mut browser = Self { driver_address, session: String::new(), _driver: driver, _profile: profile };
        let session = browser
            .post(
                "",
                json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": args } } } }),
            )
            .unwrap();
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    fn post(&self, path: &str, body: Value) -> Result<Value, String> {
        let answer = http::request(
            &self.driver_address,
            &format!("POST /session{}{path}", self.session),
            &[],
            &body.to_string(),
        );
        if answer.status == 200 {
            Ok(serde_json::from_str::<Value>(&answer.body).unwrap()["value"].take())
        } else {
            Err(answer.body)
        }
    }

    pub fn open(&self, url: &str) {
        self.post("/url", json!({ "url": url })).unwrap();
    }

    /// A page that reloads itself may do so in the middle, so it tries again.
    pub fn evaluate(&self, expression: &str) -> Value {
        let mut value = None;
        eventually("the page answers", || {
            value = self
                .post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
                .ok();
            value.is_some()
        });
        value.unwrap()
    }

    /// With each run of white space as one space.
    pub fn text(&self) -> String {
        self.evaluate("document.body.innerText")
            .as_str()
            .unwrap()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[track_caller]
    pub fn expect(&self, text: &str) {
        let mut last = String::new();
        eventually(&format!("the page shows {text:?}"), || {
            if std::mem::replace(&mut last, self.text()) != last {
                println!("the page shows: {last}");
            }
            last.contains(text)
        });
    }

    fn on_element(&self, xpath: &str, action: &str, body: Value) {
        eventually(&format!("the page has {xpath}"), || {
            let element = self.post("/element", json!({ "using": "xpath", "value": xpath }));
            let id = element.map(|element| {
                element.as_object().unwrap().values().next().unwrap().as_str().unwrap().to_owned()
            });
            id.and_then(|id| self.post(&format!("/element/{id}/{action}"), body.clone())).is_ok()
        });
    }

    /// The first link, button, option or label with that text.
    pub fn click(&self, text: &str) {
        self.click_at(&format!(
            "//*[self::a or self::button or self::option or self::label][normalize-space()='{text}']"
        ));
    }

    pub fn click_at(&self, xpath: &str) {
        self.on_element(xpath, "click", json!({}));
    }

    pub fn fill(&self, name: &str, text: &str) {
        let xpath = format!("//input[@name='{name}' and not(@type='hidden')]");
        self.on_element(&xpath, "clear", json!({}));
        self.on_element(&xpath, "value", json!({ "text": text }));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        http::request(&self.driver_address, &format!("DELETE /session{}", self.session), &[], "");
    }
}
