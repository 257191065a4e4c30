//! The routes that change something.

use axum::{
    Extension, Json,
    body::Bytes,
    extract::{Path, Query, State},
    http::HeaderMap,
    response::IntoResponse,
};
use serde::de::DeserializeOwned;
use shaper_engine::{clock::moment, view::View};
use shaper_policy::{
    refuse,
    syntax::{fields::Fields, problems::Problems},
};

use super::{
    body,
    peer::Peer,
    reply::Reply,
    wire::{ChangeQuery, Failure, InjectQuery, QuotaQuery, RuleBody},
};
use crate::daemon::{
    author::Author,
    edit::{Edit, PolicyEdit, Reload},
    handle::{Change, Handle},
    outcome::Outcome,
    overrides::{self, Adjusted},
};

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
        let (author, caller) = (self.peer.author(&self.headers)?, self.peer.0.caller);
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
    async fn make<T: Send + 'static>(
        &self,
        name: String,
        adjust: impl FnOnce(&View, &str) -> Result<T, Problems> + Send + 'static,
    ) -> anyhow::Result<T> {
        let Peer { author, caller } = self.peer.0.clone();
        let adjusted = self.daemon.adjust(move |view| {
            caller.ensure_waiting()?;
            author.require_right_to(&name, &view.policy)?;
            anyhow::Ok(adjust(view, &name)?)
        });
        adjusted.await?
    }

    fn report(&self, change: String) {
        self.daemon.change_log.report(change, &self.peer.author);
    }

    fn answer(&self, adjusted: Adjusted) -> Reply {
        adjusted
            .changes
            .iter()
            .filter(|_| !adjusted.dry_run)
            .for_each(|it| self.report(it.clone()));
        Ok(Json(adjusted).into_response())
    }
}

pub async fn grant(
    adjuster: Adjuster,
    Query(QuotaQuery { rule, key, amount, dry_run, .. }): Query<QuotaQuery>,
) -> Reply {
    let (rule, amount) =
        rule.zip(amount).ok_or_else(|| Problems::of("a grant needs `rule` and `amount`"))?;
    let granted = adjuster.make(rule, move |view, rule| {
        overrides::grant(view, rule, key.as_deref(), amount, dry_run, moment())
    });
    adjuster.answer(granted.await?)
}

pub async fn reset(
    adjuster: Adjuster,
    Query(QuotaQuery { rule, key, dry_run, .. }): Query<QuotaQuery>,
) -> Reply {
    let rule = rule.ok_or_else(|| Problems::of("a reset needs `rule`"))?;
    if dry_run {
        refuse!("a reset has no dry run: `GET /v1/quotas` shows what it would clear");
    }
    let reset = adjuster
        .make(rule, move |view, rule| overrides::reset(view, rule, key.as_deref(), moment()));
    adjuster.answer(reset.await?)
}

pub async fn inject(
    adjuster: Adjuster,
    Path(name): Path<String>,
    Query(InjectQuery { overload, lasts }): Query<InjectQuery>,
) -> Reply {
    let injected = adjuster
        .make(name, move |view, name| overrides::inject(view, name, overload, lasts, moment()));
    let pool = injected.await?;
    adjuster.report(format!("pool `{}`: an overload of {overload} for {lasts}", pool.name));
    Ok(Json(pool).into_response())
}
