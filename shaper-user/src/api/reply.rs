//! Turns results into responses.

use std::{
    io::{self, BufWriter, Write},
    thread,
};

use axum::{
    Json,
    body::{Body, Bytes},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use shaper_datapath::host;
use shaper_engine::text::write_json;
use tokio::sync::mpsc;

use super::wire::Failure;
use crate::daemon::author::Forbidden;

const CHUNK_BYTES: usize = 256 << 10;

pub type Reply = Result<Response, Refusal>;

pub struct Refusal(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let failure = Failure::from(&self.0);
        let status = if failure.problems.is_some() {
            StatusCode::BAD_REQUEST
        } else if self.0.is::<Forbidden>() {
            StatusCode::FORBIDDEN
        } else {
            StatusCode::INTERNAL_SERVER_ERROR
        };
        (status, Json(failure)).into_response()
    }
}

/// A failure that is about the connection or the route.
pub fn refuse(status: StatusCode, error: String) -> Response {
    (status, Json(Failure { error, problems: None })).into_response()
}

/// Sends the JSON as it is written, so that it is never in memory whole. That takes a thread of its
/// own, which a slow client can hold up at no cost to others.
pub fn stream(value: impl Serialize + Send + 'static) -> Reply {
    let (sender, mut chunks) = mpsc::channel(2);
    thread::Builder::new().spawn(move || {
        let mut writer = BufWriter::with_capacity(CHUNK_BYTES, Chunks(&sender));
        if let Err(error) = write_json(&mut writer, &value).and_then(|()| writer.flush()) {
            sender.blocking_send(Err(error)).ok();
        }
        drop((writer, value));
        host::trim_heap();
    })?;
    let body = Body::from_stream(futures_util::stream::poll_fn(move |task| chunks.poll_recv(task)));
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

struct Chunks<'a>(&'a mpsc::Sender<io::Result<Bytes>>);

impl Write for Chunks<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
