//! The hypergol process. `docs/architecture.md` is the map.

mod access;
mod cli;
mod control;
mod core;
mod handlers;
mod names;
mod refusal;
mod server;

use std::process::ExitCode;

use clap::Parser;

/// Buffers are allocated on one core and often freed on another, which this allocator does without a lock.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    match cli::Cli::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
