//! The other end of the socket.

use std::{fmt, io::ErrorKind, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use axum::body::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Method, Response, body::Incoming, client::conn::http1, header::HOST};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Serialize, de::DeserializeOwned};
use shaper_engine::report::events::Event;
use tokio::{net::UnixStream, task::AbortHandle};

use super::wire::{Failure, REMOTE_HEADER};
use crate::daemon::author::Remote;

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Client {
    pub socket: PathBuf,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// The path and the query.
    pub target: String,
    pub body: String,
    /// Set only by a node that passes on a command from the fleet.
    pub remote: Option<Remote>,
}

#[derive(Debug)]
pub struct NoDaemon(PathBuf);

impl fmt::Display for NoDaemon {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "no daemon is running at {}: start one with `shaper run`", self.0.display())
    }
}

impl std::error::Error for NoDaemon {}

impl Request {
    pub fn get(route: &str) -> Self {
        Self::new(Method::GET, route)
    }

    pub fn new(method: Method, route: &str) -> Self {
        Self {
            method: method.to_string(),
            target: format!("/v1/{route}"),
            body: String::new(),
            remote: None,
        }
    }

    /// Adds a user's text to the path.
    pub fn named(self, name: &str) -> Self {
        Self {
            target: format!("{}/{}", self.target, utf8_percent_encode(name, NON_ALPHANUMERIC)),
            ..self
        }
    }

    pub fn query(self, query: &impl Serialize) -> Result<Self> {
        Ok(Self {
            target: format!("{}?{}", self.target, serde_urlencoded::to_string(query)?),
            ..self
        })
    }

    pub fn body(self, body: &impl Serialize) -> Result<Self> {
        Ok(Self { body: serde_json::to_string(body)?, ..self })
    }
}

pub fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(future);
    // Dropping it would wait for a name server that does not answer.
    runtime.shutdown_background();
    result
}

async fn patiently<T>(answer: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(PATIENCE, answer).await.map_err(|_| {
        anyhow!("the daemon has not answered in {PATIENCE:?}; what it has not done by now, it will not do")
    })?
}

/// Hangs up when it is dropped, which tells the daemon to drop a change that it has yet to make.
struct Hangup(Option<AbortHandle>);

impl Drop for Hangup {
    fn drop(&mut self) {
        self.0.iter().for_each(AbortHandle::abort);
    }
}

impl Client {
    pub fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let body = block_on(self.fetch(request))?;
        serde_json::from_slice(&body)
            .context("cannot read the daemon's answer; is it another version of shaper? Use the program that it runs, or restart it")
    }

    pub async fn fetch(&self, request: Request) -> Result<Bytes> {
        let whole = async { Ok(self.open(request).await?.collect().await?.to_bytes()) };
        patiently(whole).await
    }

    /// Hands the answer on piece by piece, for one that may be too large to hold.
    pub async fn stream(
        &self,
        request: Request,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut body = patiently(self.open(request)).await?.into_body();
        let cut = "the answer is cut short: the daemon has gone, or this was too slow to read it";
        while let Some(frame) =
            patiently(async { body.frame().await.transpose().context(cut) }).await?
        {
            frame.data_ref().map(|bytes| take(bytes)).transpose()?;
        }
        Ok(())
    }

    pub async fn events(&self) -> Result<EventStream> {
        let body = self.open(Request::get("events")).await?.into_body();
        Ok(EventStream { body, unread: Vec::new() })
    }

    /// Gives the body of a successful answer as it comes.
    async fn open(&self, request: Request) -> Result<Response<Incoming>> {
        let stream =
            UnixStream::connect(&self.socket).await.map_err(|error| match error.kind() {
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                    NoDaemon(self.socket.clone()).into()
                }
                ErrorKind::PermissionDenied => {
                    anyhow!("only its owner may open {}: run this with sudo", self.socket.display())
                }
                _ => anyhow!("cannot reach the daemon at {}: {error}", self.socket.display()),
            })?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        let mut hangup = Hangup(Some(tokio::spawn(connection).abort_handle()));
        let mut head = hyper::Request::builder()
            .method(request.method.as_str())
            .uri(request.target)
            .header(HOST, "shaper");
        if let Some(remote) = &request.remote {
            head = head.header(REMOTE_HEADER, serde_urlencoded::to_string(remote)?);
        }
        let response = sender.send_request(head.body(Full::new(Bytes::from(request.body)))?).await;
        let response = response.context("the daemon went away before it answered (see its log, and `shaper status` for what is in force)")?;
        hangup.0 = None;
        if response.status().is_success() {
            return Ok(response);
        }
        Err(serde_json::from_slice::<Failure>(&response.collect().await?.to_bytes())?.into())
    }
}

pub struct EventStream {
    body: Incoming,
    unread: Vec<u8>,
}

impl EventStream {
    /// `None` once the daemon has gone. Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                return Ok(Some(serde_json::from_slice(self.unread.drain(..=end).as_slice())?));
            }
            let Some(Ok(frame)) = self.body.frame().await else { return Ok(None) };
            self.unread.extend(frame.data_ref().into_iter().flatten());
        }
    }
}
