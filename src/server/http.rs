//! The HTTP port, on a side thread that is off the message path. It has the same users and TLS as the rest.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::tls::{HANDSHAKE_BYTE, Tls};
use crate::core::Node;

const MAX_CONNECTIONS: usize = 256;
/// For a handshake, and for each request's header.
const PATIENCE: Duration = Duration::from_secs(30);

pub fn spawn(listener: std::net::TcpListener, node: Arc<Node>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
    thread::Builder::new()
        .name("http".into())
        .spawn(move || runtime.block_on(serve(listener, node)))
        .map(drop)
}

async fn serve(listener: TcpListener, node: Arc<Node>) {
    let routes = Router::new()
        .fallback(async || StatusCode::NOT_FOUND)
        .layer(middleware::from_fn_with_state(Arc::clone(&node), authenticate))
        // Open to probes. The port starts after recovery, so an answer means that the broker serves.
        .route("/healthz", get(async || "ok\n"));
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = Arc::clone(&slots).acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (tls, routes) = (node.settings.tls.clone(), routes.clone());
        tokio::spawn(async move { (negotiate(socket, tls, routes).await, slot) });
    }
}

async fn negotiate(socket: TcpStream, tls: Option<Tls>, routes: Router) -> io::Result<()> {
    let mut first = [0];
    timeout(PATIENCE, socket.peek(&mut first)).await??;
    match tls {
        Some(tls) if first == [HANDSHAKE_BYTE] => {
            converse(
                timeout(PATIENCE, tokio_rustls::TlsAcceptor::from(tls.config).accept(socket)).await??,
                routes,
            )
            .await
        }
        Some(tls) if !tls.allows_plain_text => Ok(()),
        _ => converse(socket, routes).await,
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, routes: Router) -> io::Result<()> {
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
    http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes))
        .await
        .map_err(io::Error::other)
}

async fn authenticate(State(node): State<Arc<Node>>, request: Request, next: Next) -> Response {
    let basic = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.as_bytes().strip_prefix(b"Basic "));
    let pair =
        basic.and_then(|encoded| String::from_utf8(STANDARD.decode(encoded).ok()?).ok()).unwrap_or_default();
    if node
        .users
        .load()
        .as_ref()
        .is_none_or(|users| pair.split_once(':').is_some_and(|(user, secret)| users.accepts(user, secret)))
    {
        return next.run(request).await;
    }
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Basic realm=\"hypergol\"")]).into_response()
}
