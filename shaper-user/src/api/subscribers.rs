//! The routes under `/v1/subscribers`.

use std::{collections::HashMap, sync::Arc};

use axum::{
    body::Bytes,
    extract::{Path, Query, State},
};
use serde::{Deserialize, Serialize, Serializer};
use shaper_engine::{
    clock::now,
    report::subscribers::{Busiest, Listed, Subscribers},
};
use shaper_policy::{
    Policy,
    check::subscriber_spec::SubscriberSpec,
    refuse,
    syntax::{fields::Patch, problems::Problems},
};

use super::{
    changes::{Changer, parse},
    reply::{self, Reply},
};
use crate::daemon::{edit::PolicyEdit, handle::Handle};

const DEFAULT_BUSIEST: usize = 20;

#[derive(Serialize, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct ListQuery {
    /// Only those with this address or MAC, or with this in their name or that of their circuit or a device
    #[arg(value_name = "TEXT")]
    pub name: Option<String>,
    /// Show the busiest of the addresses that have the plan for `unlisted`
    #[arg(long, conflicts_with = "name")]
    #[serde(default)]
    pub unlisted: bool,
    /// How many to show [default: all, and 20 with --unlisted]
    #[arg(long, value_name = "N")]
    pub top: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct SubscriberBody {
    #[serde(default)]
    pub replace: bool,
    /// Those of a [`SubscriberSpec`].
    #[serde(flatten)]
    pub keys: Patch,
}

impl SubscriberBody {
    pub fn spec(&self) -> Result<SubscriberSpec, Problems> {
        let mut spec = SubscriberSpec::default();
        let all_set = self.keys.0.iter().try_for_each(|(key, json)| spec.set(key, json));
        all_set.map(|()| spec).map_err(Problems::of)
    }
}

pub async fn add(changer: Changer, Path(name): Path<String>, body: Bytes) -> Reply {
    let body: SubscriberBody = parse(body).await?;
    let spec = Box::new(body.spec()?);
    changer.make(PolicyEdit::AddSubscriber { name, spec, replaces: body.replace }).await
}

pub async fn remove(changer: Changer, Path(name): Path<String>) -> Reply {
    changer.make(PolicyEdit::RemoveSubscriber { name }).await
}

/// Subscribers that are read one by one as they are written out.
struct Lazy {
    policy: Arc<Policy>,
    indices: Vec<usize>,
    top: usize,
    seconds_left: HashMap<String, f64>,
}

impl Serialize for Lazy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let all = self.indices.iter().filter_map(|index| Listed::read(&self.policy, *index));
        let all =
            all.map(|it| Listed { seconds_left: self.seconds_left.get(&it.name).copied(), ..it });
        serializer.collect_seq(all.take(self.top))
    }
}

pub async fn list(State(daemon): State<Handle>, Query(query): Query<ListQuery>) -> Reply {
    let (ListQuery { name, unlisted, top }, view) = (query, daemon.snapshot().view.clone());
    if unlisted {
        if name.is_some() {
            refuse!("`name` does not go with `unlisted`");
        }
        let read = move || Busiest::read(&view, top.unwrap_or(DEFAULT_BUSIEST), now());
        return reply::stream(tokio::task::spawn_blocking(read).await??);
    }
    let policy = view.policy.clone();
    let find = move || match name {
        Some(text) => found(&view.policy, &text),
        None => Ok((0..view.policy.roster.subscribers.len()).collect()),
    };
    let (indices, top) = (tokio::task::spawn_blocking(find).await??, top.unwrap_or(usize::MAX));
    let seconds_left = daemon.snapshot().seconds_left();
    reply::stream(Subscribers { subscribers: Lazy { policy, indices, top, seconds_left } })
}

/// A whole name finds only that subscriber.
fn found(policy: &Policy, text: &str) -> Result<Vec<usize>, Problems> {
    let is_named = policy.find_entry(text).is_some();
    let found = if is_named { Vec::new() } else { policy.roster.search(text) };
    if found.is_empty() { Ok(vec![policy.listed(text)?]) } else { Ok(found) }
}
