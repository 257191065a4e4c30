//! The web page, and the API for those with a token. `docs/web.md` describes both.
//!
//! It has a thread and a runtime of its own, so that nothing from the network holds up the socket.

mod access;
mod failures;
mod login;
mod origin;
mod page;
mod sharing;
mod tls;

use std::{
    collections::VecDeque,
    net::{IpAddr, TcpListener},
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use anyhow::Result;
use axum::{
    Extension, Router,
    extract::DefaultBodyLimit,
    middleware::{from_fn_with_state, map_response},
    routing::get,
};
use shaper_engine::report::status::WebStatus;
use shaper_policy::{
    model::web::{Origin, Web},
    syntax::problems::Problems,
};
use tokio::{
    net::TcpStream,
    sync::{OwnedSemaphorePermit, Semaphore},
    task::AbortHandle,
    time::{sleep, timeout},
};
use tracing::info;

use self::{failures::Failures, sharing::Answers, tls::Tls};
use super::{
    routes,
    server::{MOST_CONNECTIONS, READ_TIMEOUT, STALL, converse, listen},
};
use crate::daemon::handle::Handle;

/// Connections that have yet to show a token. The oldest makes room, so idle ones keep nobody out.
const MOST_STRANGERS: usize = 256;

pub struct Site {
    listener: TcpListener,
    url: String,
    tls: Option<Arc<Tls>>,
}

/// What all requests share.
struct Server {
    daemon: Handle,
    /// Browsers reach it over TLS, whoever ends that.
    is_secure: bool,
    failures: Failures,
    seats: Arc<Semaphore>,
}

struct Connection {
    from: IpAddr,
    /// It has one once it has shown a token.
    seat: OnceLock<OwnedSemaphorePermit>,
}

impl Site {
    /// `None` if the page is off.
    pub fn bind(web: Web) -> Result<Option<Self>> {
        let refusal =
            |why| Problems::of(format!("{why}; each key is a flag too, such as --web-key"));
        web.check().map_err(refusal)?;
        let Web { address: Some(address), certificate, key, proxy } = web else { return Ok(None) };
        let tls = certificate.zip(key).map(|it| Tls::open(it.into())).transpose()?.map(Arc::new);
        let listener = listen(address, "web")?;
        let (address, scheme) =
            (listener.local_addr()?, if tls.is_some() { "https" } else { "http" });
        let url = match proxy {
            Some(Origin(url)) => url,
            None if address.ip().is_unspecified() => {
                let host = nix::sys::utsname::uname()?.nodename().to_string_lossy().into_owned();
                format!("{scheme}://{host}:{}", address.port())
            }
            None => format!("{scheme}://{address}"),
        };
        Ok(Some(Self { listener, url, tls }))
    }

    pub(super) fn serve(self, daemon: Handle) -> Result<()> {
        let Self { listener, url, tls } = self;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(4)
            .build()?;
        let _within_runtime = runtime.enter();
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        info!("the web page is at {url}; `shaper web` prints a link that logs you in");
        let is_secure = url.starts_with("https:");
        daemon.web.send_replace(Some(WebStatus { url, error: None }));
        if let Some(tls) = tls.clone() {
            let status = daemon.web.clone();
            thread::Builder::new().spawn(move || tls.follow_files(&status))?;
        }
        let seats = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        let router =
            router(Arc::new(Server { daemon, is_secure, failures: Failures::default(), seats }));
        let serve = move || runtime.block_on(accept(listener, tls, router));
        thread::Builder::new().name("web".into()).spawn(serve)?;
        Ok(())
    }
}

fn router(server: Arc<Server>) -> Router {
    let session = Router::new().route("/v1/session", get(login::session).delete(login::log_out));
    let behind_a_token = routes::router(server.daemon.clone())
        .merge(session.with_state(server.clone()))
        .merge(page::files())
        .layer(from_fn_with_state(Arc::new(Answers::default()), sharing::share))
        .layer(from_fn_with_state(server.clone(), access::admit))
        .layer(DefaultBodyLimit::disable());
    let all = login::routes().with_state(server).fallback_service(behind_a_token);
    all.layer(map_response(page::protect))
}

async fn accept(listener: tokio::net::TcpListener, tls: Option<Arc<Tls>>, router: Router) {
    let mut strangers = VecDeque::<(AbortHandle, Arc<Connection>)>::new();
    loop {
        let Ok((stream, from)) = listener.accept().await else {
            // Most likely out of descriptors, until some connection ends.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        strangers.retain(|(task, it)| !task.is_finished() && it.seat.get().is_none());
        if strangers.len() >= MOST_STRANGERS {
            strangers.pop_front().inspect(|(task, _)| task.abort());
        }
        let connection = Arc::new(Connection { from: from.ip(), seat: OnceLock::new() });
        let router = Router::new().fallback_service(router.clone());
        let router = router.layer(Extension(connection.clone()));
        strangers.push_back((
            tokio::spawn(serve(stream, tls.clone(), router)).abort_handle(),
            connection,
        ));
        // Or a burst could push a client out before its request is read.
        tokio::task::yield_now().await;
    }
}

async fn serve(stream: TcpStream, tls: Option<Arc<Tls>>, router: Router) {
    stream.set_nodelay(true).ok();
    let Some(tls) = tls else { return converse(stream, router, [READ_TIMEOUT, STALL], true).await };
    if let Ok(Ok(stream)) = timeout(READ_TIMEOUT, tls.acceptor().accept(stream)).await {
        converse(stream, router, [READ_TIMEOUT, STALL], true).await;
    }
}
