//! Lets pages share a report, so that twenty of them cost the daemon little more than one.
//!
//! Only a request with `Cache-Control: max-age=N` takes part. It may get an answer that was begun up
//! to N seconds earlier.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    body::{Body, Bytes, to_bytes},
    extract::{Request, State},
    http::{Method, Uri, header::CACHE_CONTROL, response::Parts},
    middleware::Next,
    response::Response,
};
use tokio::sync::OnceCell;

use crate::{api::reply::Reply, daemon::mutex::lock};

/// Their answers are the same for each role.
const ROUTES: [&str; 7] =
    ["/v1/status", "/v1/top", "/v1/tree", "/v1/worst", "/v1/show", "/v1/attacks", "/v1/changes"];
const OLDEST: Duration = Duration::from_secs(30);
const MOST_ANSWERS: usize = 256;
const MOST_BYTES: usize = 32_000_000;

type Answer = Arc<OnceCell<(Parts, Bytes)>>;

#[derive(Default)]
pub struct Answers(Mutex<HashMap<Uri, (Instant, Answer)>>);

impl Answers {
    /// One that is young enough, whether it is finished or not, or else a new one.
    fn get(&self, uri: &Uri, max_age: Duration) -> Answer {
        let mut all = lock(&self.0);
        all.retain(|key, (begun, _)| begun.elapsed() < if key == uri { max_age } else { OLDEST });
        if all.len() >= MOST_ANSWERS && !all.contains_key(uri) {
            return Answer::default();
        }
        all.entry(uri.clone()).or_insert_with(|| (Instant::now(), Answer::default())).1.clone()
    }

    fn forget_if_full(&self, uri: &Uri) {
        let mut all = lock(&self.0);
        let sizes = all.values().filter_map(|(_, answer)| Some(answer.get()?.1.len()));
        if sizes.sum::<usize>() > MOST_BYTES {
            all.remove(uri);
        }
    }
}

pub async fn share(State(answers): State<Arc<Answers>>, request: Request, next: Next) -> Reply {
    let Some(max_age) = max_age(&request) else { return Ok(next.run(request).await) };
    let uri = request.uri().clone();
    let answer = answers.get(&uri, max_age);
    let made = answer.get_or_try_init(async || {
        let (head, body) = next.run(request).await.into_parts();
        anyhow::Ok((head, to_bytes(body, usize::MAX).await?))
    });
    let (head, body) = made.await?.clone();
    answers.forget_if_full(&uri);
    Ok(Response::from_parts(head, Body::from(body)))
}

fn max_age(request: &Request) -> Option<Duration> {
    let header = request.headers().get(CACHE_CONTROL)?.to_str().ok()?;
    let max_age = Duration::from_secs(header.strip_prefix("max-age=")?.parse().ok()?);
    let is_shared = request.method() == Method::GET && ROUTES.contains(&request.uri().path());
    is_shared.then_some(max_age.min(OLDEST))
}
