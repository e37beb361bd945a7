//! Just enough HTTP for the broker's port and for ChromeDriver.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

/// `headers` may replace the `Host`.
pub fn request(address: &str, method_and_path: &str, headers: &[(&str, &str)], body: &str) -> Answer {
    let (mut socket, len) = (TcpStream::connect(address).unwrap(), body.len().to_string());
    let all: BTreeMap<_, _> =
        [("Host", address), ("Content-Length", &len)].into_iter().chain(headers.iter().copied()).collect();
    let head: String = all.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    socket.write_all(format!("{method_and_path} HTTP/1.1\r\n{head}\r\n{body}").as_bytes()).unwrap();

    let mut reader = BufReader::new(socket);
    let lines: Vec<String> =
        reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let pairs = lines[1..].iter().map(|line| line.split_once(':').unwrap());
    let headers: BTreeMap<_, _> =
        pairs.map(|(name, value)| (name.to_lowercase(), value.trim().to_owned())).collect();
    let mut body = String::new();
    match headers.get("content-length") {
        Some(len) => drop(reader.take(len.parse().unwrap()).read_to_string(&mut body).unwrap()),
        None => loop {
            let size = reader.by_ref().lines().map(Result::unwrap).find(|line| !line.is_empty()).unwrap();
            if reader
                .by_ref()
                .take(u64::from_str_radix(&size, 16).unwrap())
                .read_to_string(&mut body)
                .unwrap()
                == 0
            {
                break;
            }
        },
    }
    Answer { status: lines[0].split(' ').nth(1).unwrap().parse().unwrap(), headers, body }
}

pub fn get(address: &str, path: &str) -> Answer {
    request(address, &format!("GET {path}"), &[], "")
}

#[derive(Debug)]
pub struct Sample {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

pub struct Scrape(pub Vec<Sample>);

impl Scrape {
    pub fn of(address: &str) -> Self {
        Self::parse(&get(address, "/metrics").body)
    }

    pub fn parse(text: &str) -> Self {
        let samples = text.lines().filter_map(|line| line.split_once('{')).map(|(name, rest)| {
            let (labels, value) = rest.rsplit_once("} ").unwrap();
            let labels = labels
                .split(',')
                .filter_map(|pair| pair.split_once('='))
                .map(|(key, value)| (key.into(), value.trim_matches('"').into()));
            Sample { name: name.into(), labels: labels.collect(), value: value.parse().unwrap() }
        });
        Self(samples.collect())
    }

    /// The series that a query such as `name topic=t` picks.
    pub fn series(&self, query: &str) -> Vec<&Sample> {
        let (name, wanted) = query.split_once(' ').unwrap_or((query, ""));
        let has = |sample: &Sample, (key, value): (&str, &str)| {
            sample.labels.get(key).is_some_and(|found| found == value)
        };
        let matches = |sample: &&Sample| {
            sample.name == name
                && wanted.split(' ').filter_map(|pair| pair.split_once('=')).all(|pair| has(sample, pair))
        };
        self.0.iter().filter(matches).collect()
    }

    pub fn sum(&self, query: &str) -> Option<f64> {
        self.series(query).iter().map(|sample| sample.value).reduce(|sum, value| sum + value)
    }
}
