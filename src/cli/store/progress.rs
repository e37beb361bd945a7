//! How far a long copy has come: a bar on a terminal, and a line now and then in a log.

use std::cell::Cell;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};

const LINE_INTERVAL: Duration = Duration::from_secs(10);

pub struct Progress {
    bar: ProgressBar,
    last_line: Cell<Instant>,
}

impl Progress {
    pub fn start(doing: &str, bytes: u64) -> Self {
        eprintln!("{doing} {}", ByteSize(bytes));
        let style =
            ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
        Self {
            bar: ProgressBar::new(bytes).with_style(style.expect("the template is valid")),
            last_line: Cell::new(Instant::now()),
        }
    }

    pub fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        if self.bar.is_hidden() && self.last_line.get().elapsed() >= LINE_INTERVAL {
            self.last_line.set(Instant::now());
            eprintln!("  {} of {}", ByteSize(self.bar.position()), ByteSize(self.bar.length().unwrap_or(0)));
        }
    }
}
