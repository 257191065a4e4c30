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

use super::{
    body::malformed,
    peer::Peer,
    reply::{self, Reply},
    turns::Turns,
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

/// What a ban and an unban have in common.
#[derive(axum::extract::FromRequestParts)]
#[from_request(state(Handle))]
pub struct Banner {
    daemon: State<Handle>,
    peer: Extension<Peer>,
    turns: Extension<Turns>,
    query: Query<DryRunQuery>,
    headers: HeaderMap,
}

impl Banner {
    async fn make<T: DeserializeOwned>(
        self,
        body: Bytes,
        change: impl FnOnce(T, Order, &Bans, &Policy) -> anyhow::Result<BanChange> + Send + 'static,
    ) -> anyhow::Result<BanChange> {
        let (author, State(daemon)) = (self.peer.author(&self.headers)?, self.daemon);
        let (caller, dry_run) = (self.peer.0.caller, self.query.dry_run);
        let work = move || {
            // A list of bans may be larger than `body::parse` lets fields be.
            let body = serde_json::from_slice(&body).map_err(malformed)?;
            caller.ensure_waiting()?;
            let order = Order { author: &author, dry_run };
            let change = change(body, order, &daemon.bans, &daemon.snapshot().view.policy)?;
            if !dry_run {
                daemon.change_log.add_bans(&change.changes, &author);
            }
            Ok(change)
        };
        self.turns.bans.run(work).await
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
    Extension(turns): Extension<Turns>,
    Query(BanQuery { address, top }): Query<BanQuery>,
) -> Reply {
    let top = top.unwrap_or(usize::MAX);
    let work = move || daemon.bans.report(address, top, &daemon.snapshot().view.policy);
    reply::stream(turns.bans.run(work).await?)
}
