//! The routes that give and take access to the web page.

use axum::{
    Extension, Json,
    extract::{Path, Query, State},
    response::IntoResponse,
};
use serde::{Deserialize, Serialize};
use shaper_engine::report::tokens::{Link, NewToken, Role, Tokens};
use shaper_policy::{refuse, syntax::problems::Place};
use tokio::task::spawn_blocking;

use super::{peer::Peer, reply::Reply, wire::NoQuery};
use crate::daemon::{author::Holder, handle::Handle, outcome::Outcome, tokens::LINK_LASTS};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RoleQuery {
    pub role: Role,
}

pub async fn list(State(daemon): State<Handle>) -> Reply {
    Ok(Json(Tokens { tokens: daemon.tokens.list() }).into_response())
}

pub async fn add(
    State(daemon): State<Handle>,
    Extension(peer): Extension<Peer>,
    Path(name): Path<String>,
    Query(RoleQuery { role }): Query<RoleQuery>,
) -> Reply {
    let added = spawn_blocking(move || {
        let token = daemon.tokens.add(Holder { name: name.clone(), role })?;
        let change = format!("added token `{name}` with the role `{role}`");
        daemon.change_log.report(change, &peer.author);
        anyhow::Ok(NewToken { name, role, token })
    });
    Ok(Json(added.await??).into_response())
}

pub async fn remove(
    State(daemon): State<Handle>,
    Extension(peer): Extension<Peer>,
    Path(name): Path<String>,
    Query(NoQuery {}): Query<NoQuery>,
) -> Reply {
    let removed = spawn_blocking(move || {
        daemon.tokens.remove(&name)?;
        let change = format!("removed token `{name}`");
        daemon.change_log.report(change.clone(), &peer.author);
        let mut outcome = Outcome { changed: true, changes: vec![change], ..Outcome::default() };
        if let Some(why) = daemon.tokens.save_error() {
            outcome.warnings.warn(Place::NOWHERE, why);
        }
        anyhow::Ok(outcome)
    });
    Ok(Json(removed.await??).into_response())
}

pub async fn add_link(
    State(daemon): State<Handle>,
    Extension(peer): Extension<Peer>,
    Query(RoleQuery { role }): Query<RoleQuery>,
) -> Reply {
    let Some(site) = daemon.web.borrow().clone() else {
        refuse!(
            "the daemon serves no page: start it with `--web 127.0.0.1:8080`, or with `web` in [daemon]"
        );
    };
    let (secret, name) = daemon.tokens.add_link(role)?;
    let change = format!("made a link that logs in as `{name}`, with the role `{role}`");
    daemon.change_log.report(change, &peer.author);
    let url = format!("{}/login?link={secret}", site.url);
    Ok(Json(Link { url, role, seconds_left: LINK_LASTS.as_secs_f64() }).into_response())
}
