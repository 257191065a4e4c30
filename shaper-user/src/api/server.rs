//! Serves routes so that no client, however slow or greedy, can stall the daemon.

use std::{
    io,
    net::TcpListener,
    os::{fd::AsFd, unix::net::UnixStream},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use axum::{
    Extension, Router,
    body::{Body, to_bytes},
    extract::{DefaultBodyLimit, Request},
    http::{StatusCode, header::CONTENT_TYPE},
    middleware::{self, Next},
    response::Response,
};
use hyper::{body::Body as _, server::conn::http1};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use shaper_policy::model::{settings::Listen, web::Web};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::UnixListener,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_io_timeout::TimeoutStream;

use super::{peer::Peer, reply::refuse, routes, web::Site};
use crate::daemon::{
    self,
    author::Author,
    handle::{Caller, Handle},
};

#[derive(Clone, Copy)]
struct Bounds {
    connections: usize,
    body_bytes: usize,
    /// How long a client may go without reading any of an answer.
    stall: Duration,
    /// How long a connection may last, however busy it keeps.
    life: Duration,
}

pub(super) const MOST_CONNECTIONS: usize = 512;
pub(super) const LARGEST_BODY: usize = 128_000_000;
pub(super) const STALL: Duration = Duration::from_secs(30);

const LOCAL: Bounds = Bounds {
    connections: MOST_CONNECTIONS,
    body_bytes: LARGEST_BODY,
    stall: STALL,
    life: Duration::MAX,
};
const PUBLIC: Bounds =
    Bounds { connections: 64, body_bytes: 0, stall: READ_TIMEOUT, life: Duration::from_secs(60) };
/// How long a client may take to send the head of a request, and again its body.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// The ports that a daemon serves beside its socket.
pub struct Ports {
    pub metrics: Option<TcpListener>,
    pub web: Option<Site>,
}

impl Ports {
    pub fn bind(metrics: Option<Listen>, web: Web) -> Result<Self> {
        let metrics = metrics.map(|address| listen(address, "metrics")).transpose()?;
        Ok(Self { metrics, web: Site::bind(web)? })
    }
}

/// `key` is the setting that has the address.
pub(super) fn listen(Listen(address): Listen, key: &str) -> Result<TcpListener> {
    TcpListener::bind(address).with_context(|| {
        let advice = format!("choose another address with --{key}, or with `{key}` in [daemon]");
        format!("cannot serve {key} on {address} ({advice})")
    })
}

/// Needs a tokio runtime to have been entered.
pub fn serve(
    (control, Ports { metrics, web }): (daemon::Sockets, Ports),
    daemon: Handle,
) -> Result<()> {
    web.map(|site| site.serve(daemon.clone())).transpose()?;
    if let Some(public) = metrics {
        public.set_nonblocking(true)?;
        let (public, router) =
            (tokio::net::TcpListener::from_std(public)?, routes::metrics_router(daemon.clone()));
        tokio::spawn(accept(PUBLIC, async move || Ok((public.accept().await?.0, router.clone()))));
    }
    let (router, mut sockets) = (routes::router(daemon), Sockets { current: None, later: control });
    tokio::spawn(accept(LOCAL, async move || {
        let stream = sockets.accept().await?;
        // The router owns this second descriptor, and so it closes with the connection.
        let socket = Arc::new(UnixStream::from(stream.as_fd().try_clone_to_owned()?));
        let author = Author::User(stream.peer_cred()?.uid());
        let peer = Peer { author, caller: Caller::Socket(Arc::downgrade(&socket)) };
        Ok((stream, router.clone().layer((Extension(peer), Extension(socket)))))
    }));
    Ok(())
}

/// The control socket, through all its replacements.
struct Sockets {
    current: Option<UnixListener>,
    later: daemon::Sockets,
}

impl Sockets {
    async fn accept(&mut self) -> io::Result<tokio::net::UnixStream> {
        loop {
            tokio::select! {
                Some(accepted) = async { Some(self.current.as_ref()?.accept().await) } => {
                    return Ok(accepted?.0);
                }
                Some(listener) = self.later.recv() => {
                    listener.set_nonblocking(true)?;
                    self.current = Some(UnixListener::from_std(listener)?);
                }
                else => return Err(io::ErrorKind::NotConnected.into()),
            }
        }
    }
}

async fn accept<S>(bounds: Bounds, mut next: impl AsyncFnMut() -> io::Result<(S, Router)>)
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    // Connections over the limit are told to try again. They take descriptors too, so they have a
    // limit of their own.
    let [served, turned_away] =
        [bounds.connections; 2].map(|count| Arc::new(Semaphore::new(count)));
    loop {
        let Ok((stream, router)) = next().await else {
            // Most likely out of descriptors, until some connection ends.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let permit = served.clone().try_acquire_owned();
        let is_served = permit.is_ok();
        let Ok(permit) = permit.or_else(|_| turned_away.clone().try_acquire_owned()) else {
            continue;
        };
        let (router, patience) = if is_served {
            let guard =
                middleware::from_fn(move |request, next| guard(bounds.body_bytes, request, next));
            (router.layer(guard).layer(DefaultBodyLimit::disable()), READ_TIMEOUT)
        } else {
            (Router::new().fallback(busy), Duration::from_millis(100))
        };
        tokio::spawn(async move {
            // A connection that ends by age must not do so in the middle of a later answer.
            let keeps_alive = is_served && bounds.life == Duration::MAX;
            let served = converse(stream, router, [patience, bounds.stall], keeps_alive);
            timeout(bounds.life, served).await.ok();
            drop(permit);
        });
    }
}

/// Serves one connection. Its client has `patience` for the head of a request, and `stall` to read on.
pub(super) async fn converse(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
    router: Router,
    [patience, stall]: [Duration; 2],
    keeps_alive: bool,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(patience).keep_alive(keeps_alive);
    let mut stream = TimeoutStream::new(stream);
    stream.set_write_timeout(Some(stall));
    http.serve_connection(TokioIo::new(Box::pin(stream)), TowerToHyperService::new(router))
        .await
        .ok();
}

pub(super) async fn busy() -> Response {
    let why = "the daemon has too many connections open: try again";
    refuse(StatusCode::SERVICE_UNAVAILABLE, why.into())
}

async fn guard(largest: usize, request: Request, next: Next) -> Response {
    match read_body(largest, request).await {
        Ok(request) => answer(request, next).await,
        Err(refusal) => refusal,
    }
}

pub(super) async fn read_body(largest: usize, request: Request) -> Result<Request, Response> {
    let too_large = || {
        refuse(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body is cut short, or over the limit of {largest} bytes"),
        )
    };
    let (head, body) = request.into_parts();
    if body.size_hint().lower() > largest as u64 {
        return Err(too_large());
    }
    match timeout(READ_TIMEOUT, to_bytes(body, largest)).await {
        Ok(Ok(body)) => Ok(Request::from_parts(head, Body::from(body))),
        Ok(Err(_)) => Err(too_large()),
        Err(_) => Err(refuse(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body took over {READ_TIMEOUT:?} to arrive"),
        )),
    }
}

/// Gives axum's own refusals the shape of ours.
pub(super) async fn answer(request: Request, next: Next) -> Response {
    let route = format!("{} {}", request.method(), request.uri().path());
    let response = next.run(request).await;
    let status = response.status();
    if status.is_success()
        || response.headers().get(CONTENT_TYPE).is_some_and(|it| it == "application/json")
    {
        return response;
    }
    let text = to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default();
    match String::from_utf8_lossy(&text) {
        text if text.is_empty() => refuse(status, format!("there is no route {route}")),
        text => refuse(status, text.into()),
    }
}
