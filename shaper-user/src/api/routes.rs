//! What each route does.

use axum::{
    Extension, Json, Router,
    body::{Body, Bytes},
    extract::{Path, Query, State},
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::{get, post, put},
};
use serde::{Serialize, de::DeserializeOwned};
use shaper_common::abi::counters::HostCounter;
use tokio::sync::{Mutex, broadcast::error::RecvError};

use super::{
    ChangeQuery, Config, Failure, InjectQuery, QuotaQuery, REMOTE_HEADER, ReportQuery, RuleBody,
};
use crate::{
    daemon::{
        desired_state::Edit,
        handle::{Author, Change, Handle, Snapshot},
        overrides,
    },
    datapath::view::{View, moment, now},
    host,
    policy::syntax::{fields::Fields, problems::Problems},
    report::{
        events::Event,
        explain::Question,
        flows::Flows,
        quotas::Quotas,
        stats::{QueueStats, Stats},
    },
};

const DEFAULT_TOP: usize = 20;

/// The user at the other end of the socket.
#[derive(Clone, Copy)]
pub struct Peer(pub u32);

pub fn router(daemon: Handle) -> Router {
    Router::new()
        .route("/v1/status", get(status))
        .route("/v1/stats", get(stats))
        .route("/v1/flows", get(flows))
        .route("/v1/explain", get(explain))
        .route("/v1/policy", get(config).put(apply))
        .route("/v1/rules/{name}", put(add).patch(set).delete(remove))
        .route("/v1/confirm", post(confirm))
        .route("/v1/quotas", get(quotas))
        .route("/v1/quotas/grant", post(grant))
        .route("/v1/quotas/reset", post(reset))
        .route("/v1/pools/{name}/inject", post(inject))
        .route("/v1/events", get(events))
        .route("/metrics", get(metrics))
        .with_state(daemon)
}

/// All that is served on the network.
pub fn metrics_router(daemon: Handle) -> Router {
    Router::new().route("/metrics", get(metrics)).with_state(daemon)
}

struct Refusal(anyhow::Error);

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
        } else {
            StatusCode::INTERNAL_SERVER_ERROR
        };
        (status, Json(failure)).into_response()
    }
}

type Reply = Result<Response, Refusal>;

/// A large report is built and written out on another thread, and holds up no other request.
async fn report<T: Serialize>(
    daemon: Handle,
    read: impl FnOnce(&Snapshot) -> anyhow::Result<T> + Send + 'static,
) -> Reply {
    let json = tokio::task::spawn_blocking(move || {
        let json = serde_json::to_vec(&read(&daemon.snapshot())?)?;
        host::trim_heap();
        anyhow::Ok(json)
    });
    Ok(([(CONTENT_TYPE, "application/json")], json.await??).into_response())
}

async fn adjust<T: Serialize + Send + 'static>(
    daemon: Handle,
    adjust: impl FnOnce(&View) -> Result<T, Problems> + Send + 'static,
) -> Reply {
    Ok(Json(daemon.adjust(adjust).await??).into_response())
}

async fn status(State(daemon): State<Handle>) -> Reply {
    let fleet = daemon.fleet.borrow().clone();
    report(daemon, |snapshot| Ok(snapshot.status(fleet))).await
}

async fn stats(State(daemon): State<Handle>, Query(query): Query<ReportQuery>) -> Reply {
    report(daemon, move |snapshot| {
        Ok(Stats {
            queues: QueueStats::read(&snapshot.attachments)?,
            ..Stats::read(&snapshot.view, query.rule.as_deref(), now())?
        })
    })
    .await
}

async fn flows(
    State(daemon): State<Handle>,
    Query(ReportQuery { rule, top }): Query<ReportQuery>,
) -> Reply {
    report(daemon, move |it| {
        Ok(Flows::read(&it.view, top.unwrap_or(DEFAULT_TOP), rule.as_deref(), now())?)
    })
    .await
}

async fn explain(State(daemon): State<Handle>, Query(question): Query<Question>) -> Reply {
    report(daemon, move |snapshot| Ok(question.answer(&snapshot.view, moment())?)).await
}

async fn config(State(daemon): State<Handle>) -> Reply {
    report(daemon, |snapshot| {
        let policy = serde_json::to_value(&*snapshot.view.policy)?;
        Ok(Config { toml: toml::to_string(&policy)?, policy })
    })
    .await
}

async fn quotas(
    State(daemon): State<Handle>,
    Query(QuotaQuery { rule, key, top, .. }): Query<QuotaQuery>,
) -> Reply {
    report(daemon, move |it| {
        Ok(Quotas::read(
            &it.view,
            rule.as_deref(),
            key.as_deref(),
            top.unwrap_or(usize::MAX),
            moment(),
        )?)
    })
    .await
}

async fn grant(
    State(daemon): State<Handle>,
    Query(QuotaQuery { rule, key, amount, .. }): Query<QuotaQuery>,
) -> Reply {
    let (rule, amount) =
        rule.zip(amount).ok_or_else(|| Problems::of("a grant needs `rule` and `amount`"))?;
    adjust(daemon, move |view| overrides::grant(view, &rule, key.as_deref(), amount, moment()))
        .await
}

async fn reset(
    State(daemon): State<Handle>,
    Query(QuotaQuery { rule, key, .. }): Query<QuotaQuery>,
) -> Reply {
    let rule = rule.ok_or_else(|| Problems::of("a reset needs `rule`"))?;
    adjust(daemon, move |view| overrides::reset(view, &rule, key.as_deref(), moment())).await
}

async fn inject(
    State(daemon): State<Handle>,
    Path(name): Path<String>,
    Query(query): Query<InjectQuery>,
) -> Reply {
    adjust(daemon, move |view| {
        overrides::inject(view, &name, query.overload, query.lasts, moment())
    })
    .await
}

/// One line of JSON for each, for as long as the client reads.
async fn events(State(daemon): State<Handle>) -> Response {
    let lines =
        futures_util::stream::unfold((daemon.events(), daemon), async |(mut events, daemon)| {
            let event = match events.recv().await {
                Err(RecvError::Lagged(count)) => {
                    daemon.count(HostCounter::LostEvent, count);
                    Event::lost(count, "this reader is too slow").into()
                }
                event => event.ok()?,
            };
            Some((serde_json::to_string(&event).map(|line| line + "\n"), (events, daemon)))
        });
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()
}

async fn metrics(State(daemon): State<Handle>) -> Reply {
    // One at a time, so that scrapers cannot take the threads that control needs.
    static TURN: Mutex<()> = Mutex::const_new(());
    let turn = TURN.lock().await;
    let text = tokio::task::spawn_blocking(move || {
        // The work goes on if the scraper hangs up, and so must its turn.
        let _turn = turn;
        super::metrics::render(&daemon)
    })
    .await??;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}

/// What all requests for a change have in common.
#[derive(axum::extract::FromRequestParts)]
#[from_request(state(Handle))]
struct Changer {
    daemon: State<Handle>,
    peer: Extension<Peer>,
    query: Query<ChangeQuery>,
    headers: HeaderMap,
}

impl Changer {
    async fn make(self, edit: Edit) -> Reply {
        let ChangeQuery { dry_run, confirm_within, lasts, before } = self.query.0;
        if lasts.is_some() && !matches!(edit, Edit::Set { .. }) {
            return Err(
                Problems::of("only a change to a rule's fields can be made `for` a time").into()
            );
        }
        if before.is_some() && !matches!(edit, Edit::Add { .. }) {
            return Err(Problems::of("only a new rule can be put `before` another").into());
        }
        let remote = self.headers.get(REMOTE_HEADER);
        let author = match remote.map(|header| serde_urlencoded::from_bytes(header.as_bytes())) {
            Some(remote) => Author::Fleet(remote?),
            None => Author::User(self.peer.0.0),
        };
        let edit = match (edit, &author) {
            (Edit::Apply(source), Author::Fleet(_)) => Edit::ApplyFromAfar(source),
            (edit, _) => edit,
        };
        let outcome = self.daemon.change(Change { edit, dry_run, confirm_within, author }).await?;
        Ok(Json(outcome).into_response())
    }
}

/// Whatever the content type says: curl's default is not JSON.
fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Problems> {
    serde_json::from_slice(body).map_err(|error| {
        Problems::of(format!("the body is not the JSON that this route takes: {error}"))
    })
}

async fn set(changer: Changer, Path(name): Path<String>, body: Bytes) -> Reply {
    let (RuleBody { files, fields }, lasts) = (parse(&body)?, changer.query.lasts);
    changer.make(Edit::Set { name, patch: fields, files, lasts }).await
}

async fn add(changer: Changer, Path(name): Path<String>, body: Bytes) -> Reply {
    let (RuleBody { files, fields }, before) = (parse(&body)?, changer.query.before.clone());
    let fields = Box::new(fields.applied_to(&Fields::default()).map_err(Problems::of)?);
    changer.make(Edit::Add { name, fields, files, before }).await
}

async fn remove(changer: Changer, Path(name): Path<String>) -> Reply {
    changer.make(Edit::Remove { name }).await
}

async fn apply(changer: Changer, body: Bytes) -> Reply {
    let source = tokio::task::spawn_blocking(move || parse(&body)).await??;
    changer.make(Edit::Apply(source)).await
}

async fn confirm(changer: Changer) -> Reply {
    changer.make(Edit::Confirm).await
}
