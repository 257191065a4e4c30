//! The routes for bans.

use axum::{
    Extension, Json,
    body::Bytes,
    extract::{Query, State},
    response::IntoResponse,
};
use serde::de::DeserializeOwned;
use shaper_engine::report::attachment::{Attachment, Point};
use shaper_policy::{Policy, refuse};
use tokio::sync::Mutex;

use super::{
    body::malformed,
    changes::Peer,
    reply::{self, Reply},
    wire::{BanBody, BanQuery, UnbanBody},
};
use crate::daemon::{
    bans::{Bans, own_addresses::refuse_own_networks},
    handle::Handle,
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
    body: Bytes,
) -> Reply {
    let warning = unseen(&daemon.snapshot().attachments);
    let change = one_at_a_time(daemon, move |bans, policy| {
        let BanBody { addresses, lasts, reason, keep_longer, force } = parse(&body, &peer)?;
        if !force {
            refuse_own_networks(&addresses)?;
        }
        bans.add(&addresses, lasts, &reason.unwrap_or_default(), keep_longer, policy)
    });
    let mut change = change.await?;
    change.warnings.extend(warning);
    Ok(Json(change).into_response())
}

fn unseen(attachments: &[Attachment]) -> Option<String> {
    let egress_only = attachments.iter().filter(|it| it.attached == [Point::TcEgress]);
    let names = Vec::from_iter(egress_only.take(10).map(|it| it.name.as_str())).join(", ");
    (!names.is_empty()).then(|| {
        format!(
            "bans have no effect on {names}, where only egress is limited: add a rule for ingress"
        )
    })
}

pub async fn unban(
    State(daemon): State<Handle>,
    Extension(peer): Extension<Peer>,
    body: Bytes,
) -> Reply {
    let change = one_at_a_time(daemon, move |bans, policy| {
        let UnbanBody { addresses, all, reason } = parse(&body, &peer)?;
        if all && !addresses.is_empty() {
            refuse!("give either `addresses` or `all`");
        }
        bans.lift((!all).then_some(&addresses), reason.as_deref(), policy)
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
