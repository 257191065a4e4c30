//! Which request goes where.

use axum::{
    Extension, Router,
    routing::{delete, get, post, put},
};

use super::{
    attacks, bans,
    changes::{add, apply, confirm, grant, inject, note_refusal, remove, reset, set},
    containers,
    history::{changes, show, usage, usage_as_csv, worst},
    reports::{
        config, events, explain, flows, metrics, plans, quotas, search, stats, status, top, tree,
    },
    subscribers, tokens,
    turns::Turns,
};
use crate::daemon::handle::Handle;

pub fn router(daemon: Handle) -> Router {
    Router::new()
        .route("/v1/status", get(status))
        .route("/v1/stats", get(stats))
        .route("/v1/flows", get(flows))
        .route("/v1/tree", get(tree))
        .route("/v1/top", get(top))
        .route("/v1/show", get(show))
        .route("/v1/usage", get(usage))
        .route("/v1/usage.csv", get(usage_as_csv))
        .route("/v1/changes", get(changes))
        .route("/v1/search", get(search))
        .route("/v1/plans", get(plans))
        .route("/v1/worst", get(worst))
        .route("/v1/explain", get(explain))
        .route("/v1/policy", get(config).put(apply))
        .route("/v1/policy/refusal", put(note_refusal))
        .route("/v1/rules/{name}", put(add).patch(set).delete(remove))
        .route("/v1/subscribers", get(subscribers::list))
        .route("/v1/subscribers/{name}", put(subscribers::add).delete(subscribers::remove))
        .route("/v1/containers", get(containers::list).post(containers::add))
        .route("/v1/containers/keep", post(containers::keep))
        .route("/v1/containers/{network}/{id}/{ifname}", delete(containers::remove))
        .route("/v1/confirm", post(confirm))
        .route("/v1/quotas", get(quotas))
        .route("/v1/quotas/grant", post(grant))
        .route("/v1/quotas/reset", post(reset))
        .route("/v1/pools/{name}/inject", post(inject))
        .route("/v1/bans", get(bans::list).post(bans::ban))
        .route("/v1/bans/lift", post(bans::unban))
        .route("/v1/attacks", get(attacks::list))
        .route("/v1/attacks/{id}", get(attacks::one))
        .route("/v1/attacks/{id}/pcap", get(attacks::capture))
        .route("/v1/events", get(events))
        .route("/v1/tokens", get(tokens::list))
        .route("/v1/tokens/{name}", put(tokens::add).delete(tokens::remove))
        .route("/v1/links", post(tokens::add_link))
        .route("/metrics", get(metrics))
        .layer(Extension(Turns::new()))
        .with_state(daemon)
}

/// All that is served with no token.
pub fn metrics_router(daemon: Handle) -> Router {
    Router::new().route("/metrics", get(metrics)).layer(Extension(Turns::new())).with_state(daemon)
}
