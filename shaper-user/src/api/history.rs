//! The routes that read the history.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use axum::{
    Extension,
    extract::{Query, State},
    http::header::CONTENT_TYPE,
    response::{AppendHeaders, IntoResponse},
};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use shaper_common::abi::id::Id;
use shaper_engine::{
    clock,
    history::{
        Row, find, merged,
        periods::{Resolution, Window},
        span::{self, window},
    },
    quality::Recent,
    report::status::TemporaryStatus,
    report::{
        show::{Overview, Rows},
        tree,
        usage::{Extras, Usage, export::as_csv},
        worst::{Figures, Measure, Worst},
    },
};
use shaper_policy::{
    Policy,
    model::subject::{Subject, ids_named},
    refuse,
    syntax::{problems::Problems, quantity::Time},
};

use super::{
    reply::{self, Reply},
    reports,
    turns::Turns,
    wire::TextQuery,
};
use crate::{
    daemon::{
        handle::Handle,
        history::{History, read_counters},
    },
    state::history::months::Percentiles,
};

const DEFAULT_TOP: usize = 5;
/// `show` goes without its chart rather than wait longer for a large query or save.
const WAIT_FOR_CHART: Duration = Duration::from_secs(5);

const DEFAULT_WORST: usize = 20;
/// For how long `worst` counts drops, unless it takes them from the history.
const WATCH_FOR_DROPS: Duration = Duration::from_millis(250);

/// Has the warnings of a response that is no JSON, each in a header of its own, percent-encoded.
const WARNING_HEADER: &str = "shaper-warning";

#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct UsageQuery {
    /// Only this subscriber, rule or pool, period by period; an address stands for its subscriber
    pub name: Option<String>,
    /// The start: a time ago such as 1h or 30d, a day such as 2027-03-01, or 2027-03-01T18:00 [default: 24h]
    #[arg(long, value_name = "TIME")]
    pub since: Option<String>,
    /// The end, written the same way; it is not included [default: now]
    #[arg(long, value_name = "TIME")]
    pub until: Option<String>,
    /// One month in the daemon's time zone, such as 2026-11, with the 95th percentile of its rates
    #[arg(long, value_name = "MONTH", conflicts_with_all = ["since", "until"])]
    pub month: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShowQuery {
    /// A name or an address.
    pub name: String,
    pub interval: Option<Time>,
    pub top: Option<usize>,
    /// Leaves out the flows and the last day, for those who ask again and again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub brief: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
pub struct WorstQuery {
    /// rtt goes by the round trip on the near side, retransmits and drops by their shares [default: rtt]
    #[arg(long, value_name = "rtt|retransmits|drops")]
    pub by: Option<Measure>,
    /// List pools, and not subscribers and rules
    #[arg(long)]
    pub pools: bool,
    /// Go by the history from this time on, such as 1h or 2027-03-01T18:00 [default: the latest traffic]
    #[arg(long, value_name = "TIME")]
    pub since: Option<String>,
    /// The time over which the latest drops are counted [default: 250ms]
    #[arg(long, value_name = "TIME", conflicts_with = "since")]
    pub interval: Option<Time>,
    /// How many to list [default: 20]
    #[arg(long, value_name = "N")]
    pub top: Option<usize>,
}

pub async fn worst(
    State(daemon): State<Handle>,
    Extension(turns): Extension<Turns>,
    Query(WorstQuery { by, pools, since, interval, top }): Query<WorstQuery>,
) -> Reply {
    let interval = tree::interval(interval.or(Some(Time(WATCH_FOR_DROPS))))?;
    let queue = if since.is_some() { turns.history } else { turns.watchers };
    let worst = queue.run(move || {
        let (now, history) = (Timestamp::now(), &daemon.history);
        let settings = daemon.snapshot().view.policy.settings.clone();
        let window = since.map(|it| window([Some(&it), None], &settings, now)).transpose()?;
        let figures = match window {
            Some(it) => Figures {
                quality: history.quality_of_all(it, now)?,
                totals: history.totals(it, now)?,
            },
            None => present_figures(&daemon, interval),
        };
        let (by, top) = (by.unwrap_or(Measure::Rtt), top.unwrap_or(DEFAULT_WORST));
        let since = window.map(|it| it.resolution.time_of(it.since, &settings.zone()));
        Ok(Worst { since, ..Worst::of(&daemon.snapshot().view, &figures, by, pools, top) })
    });
    reply::stream(worst.await?)
}

fn present_figures(daemon: &Handle, interval: Duration) -> Figures {
    let read = || read_counters(&daemon.snapshot().view, None);
    let watch = || {
        let (until, before) = (Instant::now() + interval, merged(read()));
        thread::sleep(until.saturating_duration_since(Instant::now()));
        Vec::from_iter(read().into_iter().map(|Row { id, totals }| {
            let earlier = find(&before, id).map(|at| before[at].totals).unwrap_or_default();
            Row { id, totals: totals.since(earlier) }
        }))
    };
    // With many subscribers, each half takes a tenth of a second.
    thread::scope(|scope| {
        let totals = scope.spawn(watch);
        let recent = |(id, it): (Id, Recent)| Row { id: id.0, totals: it.quality };
        let quality = daemon.monitor().all_recent(clock::now()).map(recent).collect();
        Figures { quality, totals: totals.join().expect("reading counters does not panic") }
    })
}

pub async fn usage(
    State(daemon): State<Handle>,
    Extension(turns): Extension<Turns>,
    Query(query): Query<UsageQuery>,
) -> Reply {
    reply::stream(turns.history.run(move || past(&daemon, &query)).await?)
}

pub async fn usage_as_csv(
    State(daemon): State<Handle>,
    Extension(turns): Extension<Turns>,
    Query(query): Query<UsageQuery>,
) -> Reply {
    let export = turns.history.run(move || {
        let usage = past(&daemon, &query)?;
        Ok((as_csv(&usage, query.month.is_some())?, usage.warnings))
    });
    let (csv, warnings) = export.await?;
    let header =
        |it: &String| (WARNING_HEADER, utf8_percent_encode(it, NON_ALPHANUMERIC).to_string());
    let warnings = AppendHeaders(warnings.iter().map(header));
    Ok(([(CONTENT_TYPE, "text/csv; charset=utf-8")], warnings, csv).into_response())
}

pub async fn changes(
    State(daemon): State<Handle>,
    Extension(turns): Extension<Turns>,
    Query(TextQuery { text, top }): Query<TextQuery>,
) -> Reply {
    let (text, top) = (text.unwrap_or_default(), top.unwrap_or(reports::DEFAULT_TOP));
    reply::stream(turns.watchers.run(move || daemon.change_log.find(&text, top)).await?)
}

pub async fn show(
    State(daemon): State<Handle>,
    Extension(turns): Extension<Turns>,
    Query(query): Query<ShowQuery>,
) -> Reply {
    let (interval, top) = (tree::interval(query.interval)?, query.top.unwrap_or(DEFAULT_TOP));
    let rows = Rows { top, flows: if query.brief { 0 } else { top } };
    let (view, name) = (daemon.snapshot().view.clone(), query.name.clone());
    let watcher = daemon.clone();
    let watch = move || {
        let subject = Subject::search(&view.policy, &name)?;
        let mut overview = Overview::watch(&view, subject, rows, interval);
        overview.conclude(&view, subject, &watcher.monitor());
        let is_own = |it: &TemporaryStatus| {
            Subject::named(&view.policy, &it.rule)
                .is_some_and(|it| it.id(&view.policy) == subject.id(&view.policy))
        };
        overview.temporary = watcher.snapshot().temporary().into_iter().filter(is_own).collect();
        Ok(overview)
    };
    if query.brief {
        return reply::stream(turns.brief_watchers.run(watch).await?);
    }
    let mut overview = turns.watchers.run(watch).await?;
    // If the subject was removed meanwhile, its counters may belong to another by now.
    let policy = daemon.snapshot().view.policy.clone();
    let id = Subject::search(&policy, &query.name)?.id(&policy);

    let history = Arc::clone(&daemon.history);
    let last_day = turns.history.run(move || {
        let now = Timestamp::now();
        let extras = Extras { policy: &policy, cuts: Vec::new(), percentiles: None };
        of_one(&history, id.0, (window([None; 2], &policy.settings, now)?, &extras), now)
    });
    match tokio::time::timeout(WAIT_FOR_CHART, last_day)
        .await
        .context("the history is busy")
        .flatten()
    {
        Ok(usage) => overview.last_day = Some(usage),
        Err(error) => overview.warnings.push(format!("its last day is not shown: {error:#}")),
    }
    reply::stream(overview)
}

fn past(daemon: &Handle, UsageQuery { name, since, until, month }: &UsageQuery) -> Result<Usage> {
    let (history, now) = (&daemon.history, Timestamp::now());
    let policy = &*daemon.snapshot().view.policy.clone();
    let zone = &policy.settings.zone();
    let window = match month {
        Some(_) if since.is_some() || until.is_some() => {
            refuse!("`month` does not go with `since` or `until`")
        }
        Some(month) => span::month(month, zone, now)?,
        None => window([since.as_deref(), until.as_deref()], &policy.settings, now)?,
    };
    let (id, caveat) =
        name.as_ref().map(|name| look_up(history, policy, name)).transpose()?.unzip();
    let (mut warnings, cuts) = (Vec::from_iter(caveat.flatten()), history.store().cuts()?);
    let mut extras = Extras { policy, cuts, percentiles: None };
    if month.is_some() {
        let Percentiles { rows, known_since } = history.store().percentiles(window, id, now)?;
        let since = known_since.map(|step| Resolution::STEPS.time_of(step, zone));
        warnings.extend(since.map(|it| {
            format!("the 95th percentile lacks the time before {it}, whose rates were not kept")
        }));
        extras.percentiles = rows;
    }
    let mut usage = match id {
        Some(id) => of_one(history, id, (window, &extras), now)?,
        None => {
            let rows = history.totals(window, now)?;
            let labels = history.labels(rows.iter().map(|row| row.id))?;
            Usage::of_all((window, &extras), rows, &history.quality_of_all(window, now)?, labels)
        }
    };
    usage.warnings.append(&mut warnings);
    let horizon = Resolution::DAYS.horizon(now, zone);
    if window.since < horizon {
        let day = Timestamp::from_second(horizon)?.strftime("%F");
        usage.warnings.push(format!("days before {day} may be missing: 13 months are kept"));
    }
    let failure = history.status().save_error;
    usage
        .warnings
        .extend(failure.map(|why| format!("what is not saved yet counts for now: {why}")));
    Ok(usage)
}

fn of_one(
    history: &History,
    id: u64,
    (window, extras): (Window, &Extras),
    now: Timestamp,
) -> Result<Usage> {
    let label = history.labels([id])?.remove(&id);
    let label =
        label.ok_or_else(|| Problems::of("it has just been removed, and has used nothing"))?;
    let quality = history.quality_of_periods(id, window, now)?;
    Ok(Usage::of_one((window, extras), (id, label), history.periods(id, window, now)?, &quality))
}

/// Gives an id and its caveat. A name in the policy comes first, then one that has left it, then an address.
fn look_up(history: &History, policy: &Policy, name: &str) -> Result<(u64, Option<String>)> {
    if Subject::named(policy, name).is_none() {
        let known = history.labels(ids_named(name).map(|id| id.0))?;
        if let Some(id) = ids_named(name).find(|id| known.contains_key(&id.0)) {
            return Ok((id.0, None));
        }
    }
    let subject = Subject::find(policy, name)?;
    Ok((subject.id(policy).0, subject.caveat(policy)))
}
