//! The routes for bans.

use axum::{
    Extension, Json,
    body::Bytes,
    extract::{Query, State},
    http::HeaderMap,
    response::IntoResponse,
};
use serde::de::DeserializeOwned;
use shaper_engine::report::{attachment::Point, bans::BanChange};
use shaper_policy::{Policy, refuse};
use tokio::sync::Mutex;

use super::{
    body::malformed,
    peer::Peer,
    reply::{self, Reply},
    wire::{BanBody, BanQuery, DryRunQuery, UnbanBody},
};
use crate::daemon::{
    bans::{
        Bans,
        by_hand::{Order, Terms},
        own_addresses::refuse_own_networks,
    },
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

/// What a ban and an unban have in common.
#[derive(axum::extract::FromRequestParts)]
#[from_request(state(Handle))]
pub struct Banner {
    daemon: State<Handle>,
    peer: Extension<Peer>,
    query: Query<DryRunQuery>,
    headers: HeaderMap,
}

impl Banner {
    async fn make<T: DeserializeOwned>(
        self,
        body: Bytes,
        change: impl FnOnce(T, Order, &Bans, &Policy) -> anyhow::Result<BanChange> + Send + 'static,
    ) -> anyhow::Result<BanChange> {
        let (author, log) = (self.peer.author(&self.headers)?, self.daemon.change_log.clone());
        let (caller, dry_run) = (self.peer.0.caller, self.query.dry_run);
        one_at_a_time(self.daemon.0, move |bans, policy| {
            // A list of bans may be larger than `body::parse` lets fields be.
            let body = serde_json::from_slice(&body).map_err(malformed)?;
            caller.ensure_waiting()?;
            let change = change(body, Order { author: &author, dry_run }, bans, policy)?;
            if !dry_run {
                log.add(&change.changes, &author);
            }
            Ok(change)
        })
        .await
    }
}

pub async fn ban(banner: Banner, body: Bytes) -> Reply {
    let warning = unseen(&banner.daemon.snapshot());
    let change = banner.make(body, |body: BanBody, order, bans, policy| {
        let BanBody { addresses, lasts, timeouts, reason, keep_longer, force } = body;
        match force {
            true => order.author.require_admin("a ban with `force`")?,
            false => refuse_own_networks(&addresses)?,
        }
        let reason = &reason.unwrap_or_default();
        let terms = Terms { lasts, timeouts: &timeouts, reason, keeps_longer: keep_longer };
        bans.add(&addresses, terms, order, policy)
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

pub async fn unban(banner: Banner, body: Bytes) -> Reply {
    let change = banner.make(body, |UnbanBody { addresses, all, reason }, order, bans, policy| {
        if all && !addresses.is_empty() {
            refuse!("give either `addresses` or `all`");
        }
        if all {
            order.author.require_admin("lifting `all` bans")?;
        }
        bans.lift((!all).then_some(&addresses[..]), reason.as_deref(), order, policy)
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
