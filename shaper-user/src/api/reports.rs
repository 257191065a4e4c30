//! The routes that only read.

use std::sync::Arc;

use axum::{
    Extension,
    body::Body,
    extract::{Query, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value as Json, json};
use shaper_common::abi::counters::HostCounter;
use shaper_datapath::{attach::queues, host};
use shaper_engine::{
    clock::{moment, now},
    report::{
        events::Event,
        explain::{Explanation, Question},
        flows::Flows,
        live::{self, Focus, Screen},
        quotas::Quotas,
        search::Matches,
        stats::{RuleStats, Stats},
        tree,
        tree::{Baseline, Listing, PoolTree},
    },
    text::toml_of,
    view::View,
};
use tokio::sync::broadcast::error::RecvError;

use super::{
    reply::{self, Reply, refuse},
    turns::{MOST_READERS_OF_EVENTS, Turns},
    wire::{Config, QuotaQuery, ReportQuery, StatusQuery, TextQuery, TreeQuery},
};
use crate::daemon::handle::{Handle, Snapshot};

pub(super) const DEFAULT_TOP: usize = 20;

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

pub async fn status(State(daemon): State<Handle>, Query(query): Query<StatusQuery>) -> Reply {
    report(daemon.clone(), move |_| {
        let mut status = daemon.status();
        if query.brief {
            (status.rules, status.containers) = Default::default();
        }
        Ok(status)
    })
    .await
}

pub async fn search(
    State(daemon): State<Handle>,
    Query(TextQuery { text, top }): Query<TextQuery>,
) -> Reply {
    let (text, top) = (text.unwrap_or_default(), top.unwrap_or(DEFAULT_TOP));
    report(daemon, move |it| Ok(Matches::find(&it.view.policy, &text, top))).await
}

pub async fn plans(State(daemon): State<Handle>) -> Reply {
    report(daemon, |it| Ok(json!({"plans": it.written_policy().plans}))).await
}

/// [`Stats`] whose rules are read one by one as they are written out.
#[derive(Serialize)]
struct LazyStats {
    rules: LazyRules,
    #[serde(flatten)]
    rest: Map<String, Json>,
}

struct LazyRules(Arc<View>);

impl Serialize for LazyRules {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let read = |(entry, compiled)| RuleStats::read(&self.0, entry, compiled);
        serializer.collect_seq(self.0.entries().map(read))
    }
}

pub async fn stats(State(daemon): State<Handle>, Query(query): Query<ReportQuery>) -> Reply {
    let with_queues = |stats, snapshot: &Snapshot| {
        anyhow::Ok(Stats { queues: queues::stats(&snapshot.attachments)?, ..stats })
    };
    if let Some(rule) = query.rule {
        let read = move |it: &Snapshot| with_queues(Stats::read(&it.view, Some(&rule), now())?, it);
        return report(daemon, read).await;
    }
    if let Some(top) = query.top {
        let read = move |it: &Snapshot| with_queues(Stats::of_heaviest(&it.view, top, now()), it);
        return report(daemon, read).await;
    }
    let stats = tokio::task::spawn_blocking(move || {
        let snapshot = daemon.snapshot();
        let rest = with_queues(Stats::of(&snapshot.view, |_| false, now()), &snapshot)?;
        let mut rest: Map<_, _> = serde_json::from_value(serde_json::to_value(rest)?)?;
        rest.shift_remove("rules");
        anyhow::Ok(LazyStats { rules: LazyRules(snapshot.view.clone()), rest })
    });
    reply::stream(stats.await??)
}

pub async fn flows(
    State(daemon): State<Handle>,
    Query(ReportQuery { rule, top }): Query<ReportQuery>,
) -> Reply {
    report(daemon, move |it| {
        Ok(Flows::read(&it.view, top.unwrap_or(DEFAULT_TOP), rule.as_deref(), now())?)
    })
    .await
}

pub async fn tree(
    State(daemon): State<Handle>,
    Query(TreeQuery { interval, top }): Query<TreeQuery>,
) -> Reply {
    const DEFAULT_MEMBERS: usize = 3;
    let (interval, top) = (tree::interval(interval)?, top.unwrap_or(DEFAULT_MEMBERS));
    let view = daemon.snapshot().view.clone();
    let listed = if top == 0 { Listing::Nothing } else { Listing::AllPools };
    let baseline =
        tokio::task::spawn_blocking(move || Baseline::read(&view, listed, now())).await?;
    tokio::time::sleep(interval).await;
    report(daemon.clone(), move |it| {
        let mut tree = baseline.compare(&it.view, top, now());
        tree.add_tcp(&it.view, &daemon.monitor(), now());
        Ok(PoolTree { adaptive: daemon.adaptive_rates(), ..tree })
    })
    .await
}

pub async fn top(State(daemon): State<Handle>, Query(focus): Query<Focus>) -> Reply {
    let interval = tree::interval(focus.interval)?;
    let view = daemon.snapshot().view.clone();
    let baseline = tokio::task::spawn_blocking(move || live::Baseline::read(&view, now())).await?;
    tokio::time::sleep(interval).await;
    report(daemon.clone(), move |Snapshot { view, attachments, .. }| {
        let interfaces = attachments.iter().map(|it| it.name.clone()).collect();
        let mut screen = Screen { interfaces, ..baseline.compare(view, &focus, moment())? };
        screen.add_tcp(view, &daemon.monitor(), now());
        Ok(screen)
    })
    .await
}

pub async fn explain(State(daemon): State<Handle>, Query(question): Query<Question>) -> Reply {
    let bans = daemon.bans.clone();
    report(daemon, move |Snapshot { view, .. }| {
        let (explanation, banned) = question.answer(view, moment())?;
        let ban = banned.map(|prefix| bans.find(prefix, &view.policy)).transpose()?.flatten();
        Ok(Explanation { ban, ..explanation })
    })
    .await
}

pub async fn config(State(daemon): State<Handle>) -> Reply {
    report(daemon, |snapshot| {
        let policy = serde_json::to_value(snapshot.written_policy())?;
        Ok(Config { toml: toml_of(&policy), policy })
    })
    .await
}

pub async fn quotas(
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

/// One line of JSON for each, for as long as the client reads.
pub async fn events(State(daemon): State<Handle>, Extension(turns): Extension<Turns>) -> Response {
    let Ok(permit) = turns.events.try_acquire_owned() else {
        let why = format!("events have {MOST_READERS_OF_EVENTS} readers, which is the limit");
        return refuse(StatusCode::SERVICE_UNAVAILABLE, why);
    };
    let lines = futures_util::stream::unfold(
        (daemon.events(), daemon, permit),
        async |(mut events, daemon, permit)| {
            let event = match events.recv().await {
                Err(RecvError::Lagged(count)) => {
                    daemon.count(HostCounter::LostEvent, count);
                    Event::lost(count, "this reader is too slow").into()
                }
                event => event.ok()?,
            };
            Some((serde_json::to_string(&event).map(|line| line + "\n"), (events, daemon, permit)))
        },
    );
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()
}

pub async fn metrics(State(daemon): State<Handle>, Extension(turns): Extension<Turns>) -> Reply {
    let text = turns.scrapers.run(move || super::metrics::render(&daemon)).await?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}
