//! The routes of present and past attacks.

use anyhow::Result;
use axum::{
    Json,
    extract::{Path, Query, State},
    http::header::CONTENT_TYPE,
    response::IntoResponse,
};
use shaper_engine::attacks::Record;
use shaper_policy::refuse;
use tokio::task::spawn_blocking;

use super::{reply::Reply, wire::AttackQuery};
use crate::{daemon::handle::Handle, state::attack_store::MOST_CAPTURES};

const DEFAULT_LAST: usize = 100;

pub async fn list(State(daemon): State<Handle>, Query(query): Query<AttackQuery>) -> Reply {
    let last = query.last.map_or(DEFAULT_LAST, |last| last as usize);
    Ok(Json(spawn_blocking(move || daemon.defence.attacks(last)).await??).into_response())
}

pub async fn one(State(daemon): State<Handle>, Path(id): Path<u64>) -> Reply {
    Ok(Json(record(daemon, id).await?.attack).into_response())
}

pub async fn capture(State(daemon): State<Handle>, Path(id): Path<u64>) -> Reply {
    let Record { pcap, .. } = record(daemon, id).await?;
    if pcap.is_empty() {
        refuse!("attack {id} has no sample any more: only the last {MOST_CAPTURES} keep theirs");
    }
    Ok(([(CONTENT_TYPE, "application/vnd.tcpdump.pcap")], pcap).into_response())
}

async fn record(daemon: Handle, id: u64) -> Result<Record> {
    match spawn_blocking(move || daemon.defence.record(id)).await?? {
        Some(record) => Ok(record),
        None => refuse!("no attack has the id {id}: `shaper attacks` lists them"),
    }
}
