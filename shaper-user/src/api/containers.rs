//! The routes of the CNI plugin.

use std::sync::LazyLock;

use axum::{
    Json,
    body::Bytes,
    extract::{Path, State},
    response::IntoResponse,
};
use serde::{Deserialize, Serialize};
use shaper_datapath::host;
use shaper_policy::model::container::{Container, Endpoint};

use super::{
    changes::{Changer, parse},
    reply::Reply,
};
use crate::daemon::{containers::ContainerEdit, edit::Edit, handle::Handle};

/// The containers of a network that are to stay.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeepBody {
    pub network: String,
    pub endpoints: Vec<Endpoint>,
}

pub async fn list(State(daemon): State<Handle>) -> Reply {
    Ok(Json(daemon.snapshot().containers()).into_response())
}

/// Tries to add the container with `delay`, and polices it if that fails. Only an attempt shows
/// whether a device can delay, and a failed one changes nothing.
pub async fn add(changer: Changer, body: Bytes) -> Reply {
    static LACK_OF_FQ: LazyLock<Option<&str>> = LazyLock::new(host::lack_of_fq);
    let mut container: Box<Container> = parse(body).await?;
    let lack = tokio::task::spawn_blocking(|| *LACK_OF_FQ).await?;
    container.policed_because = container.policed_because.or(lack.map(Into::into));
    let edit = |container| Edit::Containers(ContainerEdit::Add(container));
    if container.policed_because.is_none() {
        match changer.clone().outcome(edit(container.clone())).await {
            Ok(outcome) => return Ok(Json(outcome).into_response()),
            Err(error) => container.policed_because = Some(format!("{error:#}")),
        }
    }
    changer.make(edit(container)).await
}

pub async fn remove(changer: Changer, Path(endpoint): Path<Endpoint>) -> Reply {
    changer.make(Edit::Containers(ContainerEdit::Remove(endpoint))).await
}

pub async fn keep(changer: Changer, body: Bytes) -> Reply {
    let KeepBody { network, endpoints } = parse(body).await?;
    let endpoints = endpoints.into_iter().collect();
    changer.make(Edit::Containers(ContainerEdit::Keep { network, endpoints })).await
}
