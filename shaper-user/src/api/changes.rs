//! The routes that change something.

use axum::{
    Extension, Json,
    body::Bytes,
    extract::{Path, Query, State},
    http::HeaderMap,
    response::IntoResponse,
};
use serde::{Serialize, de::DeserializeOwned};
use shaper_engine::{clock::moment, view::View};
use shaper_policy::syntax::{fields::Fields, problems::Problems};

use super::{
    body,
    reply::Reply,
    wire::{ChangeQuery, Failure, InjectQuery, QuotaQuery, REMOTE_HEADER, RuleBody},
};
use crate::daemon::{
    author::{Author, Remote},
    edit::{Edit, PolicyEdit, Reload},
    handle::{Caller, Change, Handle},
    outcome::Outcome,
    overrides,
};

/// Who is at the other end of the socket.
#[derive(Clone)]
pub struct Peer {
    pub user: u32,
    pub caller: Caller,
}

/// What all requests for a change have in common.
#[derive(Clone, axum::extract::FromRequestParts)]
#[from_request(state(Handle))]
pub struct Changer {
    daemon: State<Handle>,
    peer: Extension<Peer>,
    query: Query<ChangeQuery>,
    headers: HeaderMap,
}

impl Changer {
    pub(super) async fn make(self, edit: impl Into<Edit>) -> Reply {
        Ok(Json(self.outcome(edit.into()).await?).into_response())
    }

    pub(super) async fn outcome(self, edit: Edit) -> anyhow::Result<Outcome> {
        refuse_misplaced(&self.query, &edit).map_err(Problems::of)?;
        let ChangeQuery { dry_run, confirm_within, .. } = self.query.0;
        let Peer { user, caller } = self.peer.0;
        let author = remote(&self.headers)?.map_or(Author::User(user), Author::Fleet);
        let edit = match (edit, &author) {
            (Edit::Policy(PolicyEdit::Apply(source, reload)), Author::Fleet(_)) => {
                PolicyEdit::ApplyFromFleet(source, reload).into()
            }
            (edit, _) => edit,
        };
        let change = Change { edit, dry_run, confirm_within, author, caller: Some(caller) };
        self.daemon.change(change).await
    }
}

/// Where a request comes from, if from the fleet.
pub(super) fn remote(headers: &HeaderMap) -> anyhow::Result<Option<Remote>> {
    let header = headers.get(REMOTE_HEADER);
    Ok(header.map(|it| serde_urlencoded::from_bytes(it.as_bytes())).transpose()?)
}

/// A parameter that means nothing for an edit must not pass as if it had an effect.
fn refuse_misplaced(query: &ChangeQuery, edit: &Edit) -> Result<(), &'static str> {
    let is_add = matches!(edit, Edit::Policy(PolicyEdit::Add { .. }));
    let is_set = matches!(edit, Edit::Policy(PolicyEdit::Set { .. }));
    if query.lasts.is_some() && !is_add && !is_set {
        Err("only a new rule or a change to its fields can be `for` a time")
    } else if query.before.is_some() && !is_add {
        Err("only a new rule can be put `before` another")
    } else if (query.force || query.discard_live)
        && !matches!(edit, Edit::Policy(PolicyEdit::Apply(..)))
    {
        Err("`force` and `discard_live` are only for a whole policy")
    } else if query.confirm_within.is_some() && matches!(edit, Edit::Containers(_)) {
        Err("a change of containers cannot await a confirmation")
    } else {
        Ok(())
    }
}

/// Parses on another thread, since a body may be large.
pub(super) async fn parse<T: DeserializeOwned + Send + 'static>(bytes: Bytes) -> anyhow::Result<T> {
    Ok(tokio::task::spawn_blocking(move || body::parse(&bytes)).await??)
}

pub async fn set(changer: Changer, Path(name): Path<String>, body: Bytes) -> Reply {
    let (RuleBody { files, fields }, lasts) = (parse(body).await?, changer.query.lasts);
    changer.make(PolicyEdit::Set { name, patch: fields, files, lasts }).await
}

pub async fn add(changer: Changer, Path(name): Path<String>, body: Bytes) -> Reply {
    let RuleBody { files, fields } = parse(body).await?;
    let ChangeQuery { before, lasts, .. } = changer.query.0.clone();
    let fields = Box::new(fields.applied_to(&Fields::default()).map_err(Problems::of)?);
    changer.make(PolicyEdit::Add { name, fields, files, before, lasts }).await
}

pub async fn remove(changer: Changer, Path(name): Path<String>) -> Reply {
    changer.make(PolicyEdit::Remove { name }).await
}

pub async fn apply(changer: Changer, body: Bytes) -> Reply {
    let ChangeQuery { force, discard_live, .. } = changer.query.0;
    let reload = Reload { force, discard_live, ..Reload::default() };
    changer.make(PolicyEdit::Apply(parse(body).await?, reload)).await
}

/// A client has refused a policy by itself, which `status` is to show all the same.
pub async fn note_refusal(State(daemon): State<Handle>, body: Bytes) -> Reply {
    daemon.note_reload(Some(&parse::<Failure>(body).await?.into()));
    Ok(Json(Outcome::default()).into_response())
}

pub async fn confirm(changer: Changer) -> Reply {
    changer.make(PolicyEdit::Confirm).await
}

/// A request to change what the kernel has counted.
#[derive(axum::extract::FromRequestParts)]
#[from_request(state(Handle))]
pub struct Adjuster {
    daemon: State<Handle>,
    peer: Extension<Peer>,
}

impl Adjuster {
    async fn make<T: Serialize + Send + 'static>(
        self,
        adjust: impl FnOnce(&View) -> Result<T, Problems> + Send + 'static,
    ) -> Reply {
        let caller = self.peer.0.caller;
        let adjusted = self.daemon.adjust(move |view| {
            caller.ensure_waiting()?;
            anyhow::Ok(adjust(view)?)
        });
        Ok(Json(adjusted.await??).into_response())
    }
}

pub async fn grant(
    adjuster: Adjuster,
    Query(QuotaQuery { rule, key, amount, .. }): Query<QuotaQuery>,
) -> Reply {
    let (rule, amount) =
        rule.zip(amount).ok_or_else(|| Problems::of("a grant needs `rule` and `amount`"))?;
    adjuster.make(move |view| overrides::grant(view, &rule, key.as_deref(), amount, moment())).await
}

pub async fn reset(
    adjuster: Adjuster,
    Query(QuotaQuery { rule, key, .. }): Query<QuotaQuery>,
) -> Reply {
    let rule = rule.ok_or_else(|| Problems::of("a reset needs `rule`"))?;
    adjuster.make(move |view| overrides::reset(view, &rule, key.as_deref(), moment())).await
}

pub async fn inject(
    adjuster: Adjuster,
    Path(name): Path<String>,
    Query(query): Query<InjectQuery>,
) -> Reply {
    adjuster
        .make(move |view| overrides::inject(view, &name, query.overload, query.lasts, moment()))
        .await
}
