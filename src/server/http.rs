//! The HTTP port, on a side thread that is off the message path.

use std::net::TcpListener;
use std::{io, thread};

use axum::Router;
use axum::routing::get;

pub fn spawn(listener: TcpListener) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let serve = async {
        // It starts after recovery and ends with the process, so an answer means that the broker serves.
        let routes = Router::new().route("/healthz", get(async || "ok\n"));
        axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).await
    };
    thread::Builder::new().name("http".into()).spawn(move || {
        if let Err(error) = runtime.block_on(serve) {
            tracing::error!("the HTTP port has failed: {error}");
        }
    })?;
    Ok(())
}
