//! The routes for bans.

use axum::{
    Extension, Json,
    body::Bytes,
    extract::{Query, State},
    http::HeaderMap,
    response::IntoResponse,
};
use serde::de::DeserializeOwned;
use shaper_engine::report::attachment::Point;
use shaper_policy::{Policy, refuse};
use tokio::sync::Mutex;

use super::{
    body::malformed,
    changes::{Peer, remote},
    reply::{self, Reply},
    wire::{BanBody, BanQuery, UnbanBody},
};
use crate::daemon::{
    bans::{Bans, by_hand::Terms, own_addresses::refuse_own_networks},
    handle::{Handle, Snapshot},
};

/// Runs work on bans one request at a time, so that a stuck disk cannot use up the threads that
/// other requests need.
async fn one_at_a_time<T: Send + 'static>(
    daemon: Handle,
    work: impl FnOnce(&Bans, &Policy) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    static TURN: Mutex<()> = Mutex::const_new(());
    let turn = TURN.lock().await;
    tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work(&daemon.bans, &daemon.snapshot().view.policy)
    })
    .await?
}

/// A list of bans may be larger than [`super::body::parse`] lets fields be.
fn parse<T: DeserializeOwned>(body: &[u8], peer: &Peer) -> anyhow::Result<T> {
    let body = serde_json::from_slice(body).map_err(malformed)?;
    peer.caller.ensure_waiting()?;
    Ok(body)
}

pub async fn ban(
    State(daemon): State<Handle>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    body: Bytes,
) -> Reply {
    let warning = unseen(&daemon.snapshot());
    let change = one_at_a_time(daemon, move |bans, policy| {
        let BanBody { addresses, lasts, timeouts, reason, keep_longer, force } =
            parse(&body, &peer)?;
        if !force {
            refuse_own_networks(&addresses)?;
        }
        let reason = &reason.unwrap_or_default();
        let terms = Terms { lasts, timeouts: &timeouts, reason, keeps_longer: keep_longer };
        bans.add(&addresses, terms, remote(&headers)?.as_ref(), policy)
    });
    let mut change = change.await?;
    change.warnings.extend(warning);
    Ok(Json(change).into_response())
}

/// Names the policy's interfaces whose incoming packets cannot be read.
fn unseen(snapshot: &Snapshot) -> Option<String> {
    let egress_only = snapshot.attachments.iter().filter(|it| it.attached == [Point::TcEgress]);
    let named = egress_only.filter(|it| snapshot.written_policy().interface(&it.name).is_some());
    let names = Vec::from_iter(named.take(10).map(|it| it.name.as_str())).join(", ");
    (!names.is_empty()).then(|| {
        format!("bans have no effect on {names}, whose incoming frames shaper cannot read")
    })
}

pub async fn unban(
    State(daemon): State<Handle>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    body: Bytes,
) -> Reply {
    let change = one_at_a_time(daemon, move |bans, policy| {
        let UnbanBody { addresses, all, reason } = parse(&body, &peer)?;
        if all && !addresses.is_empty() {
            refuse!("give either `addresses` or `all`");
        }
        let nets = (!all).then_some(&addresses[..]);
        bans.lift(nets, reason.as_deref(), remote(&headers)?.as_ref(), policy)
    });
    Ok(Json(change.await?).into_response())
}

pub async fn list(
    State(daemon): State<Handle>,
    Query(BanQuery { address, top }): Query<BanQuery>,
) -> Reply {
    reply::stream(
        one_at_a_time(daemon, move |bans, policy| {
            bans.report(address, top.unwrap_or(usize::MAX), policy)
        })
        .await?,
    )
}
