//! Decides what a start enforces, from its flags or files and from what earlier daemons have saved.

use std::sync::Arc;

use anyhow::{Error, Result};
use shaper_engine::{clock, report::status::Refusal};
use shaper_policy::{
    Policy,
    check::live::LiveChanges,
    syntax::{files::Files, problems::Problems},
};
use tracing::{error, warn};

use super::journal;
use crate::state::{
    desired::{DesiredState, Layers},
    last_good::LastGood,
    policy_store::{self, PolicyStore, Saved},
};

pub struct FirstPolicy {
    /// Its deadlines may have passed, and it has no containers yet.
    pub desired: DesiredState,
    /// It goes on as the last daemon has left it.
    pub is_restored: bool,
    /// What the last daemon of this boot has enforced.
    pub last: Option<DesiredState>,
    /// Why the files are not used.
    pub refusal: Option<Refusal>,
    /// Why that daemon's policy cannot be read, and why the last good one cannot.
    pub unread: [Option<Error>; 2],
}

impl FirstPolicy {
    /// `read` is the outcome of reading the flags or files.
    pub fn choose(
        read: Result<Policy, Problems>,
        or_last_good: bool,
        (store, last_good): (&PolicyStore, Option<&LastGood>),
    ) -> Result<Self> {
        let origin = read.as_ref().ok().map(policy_store::digest);
        let at_hand = read.as_ref().map_or(Files::default(), |it| it.files.clone());
        let (mut last, mut unread, mut is_of_this_file) = (None, [None, None], false);
        match store.load(&at_hand) {
            Ok(Some(Saved { origin: saved, desired: Ok(mut desired), has_notes, .. }))
                if let Some(policy) =
                    read.as_ref().ok().filter(|_| Some(&saved) == origin.as_ref()) =>
            {
                let fallback = desired.fallback.as_mut().map(|it| &mut it.0);
                for layers in
                    fallback.into_iter().chain([&mut desired.layers]).filter(|_| !has_notes)
                {
                    layers.live = Arc::new(LiveChanges::between(policy, &layers.base));
                }
                let last = Some(desired.clone());
                return Ok(Self { desired, is_restored: true, last, refusal: None, unread });
            }
            Ok(Some(Saved { origin: saved, desired: Err(why), .. }))
                if Some(&saved) == origin.as_ref() =>
            {
                unread[0] = Some(why)
            }
            Ok(Some(saved)) => {
                (last, is_of_this_file) = (saved.desired.ok(), saved.is_of_this_file)
            }
            Ok(None) => {}
            Err(why) => unread[0] = Some(why),
        }
        let earlier = match last.as_ref().filter(|_| is_of_this_file) {
            Some(last) => Some(last.confirmed().clone()),
            None => last_good.and_then(|it| {
                it.load(origin.as_deref(), &at_hand).map_err(|why| unread[1] = Some(why)).ok()?
            }),
        };
        let earlier = earlier.map(|it| it.at(clock::uptime()));
        let mut warnings = Problems::default();
        if let Some((last, policy)) =
            last.as_ref().zip(read.as_ref().ok()).filter(|_| earlier.is_none())
        {
            last.layers.live.warn_of_discarding(&last.layers.base, policy, &mut warnings);
        }
        let (layers, refusal) =
            layers(read, origin.unwrap_or_default(), (earlier, or_last_good), &mut warnings)?;
        journal::problems(&warnings);
        Ok(Self { desired: DesiredState::from(layers), is_restored: false, last, refusal, unread })
    }
}

fn layers(
    read: Result<Policy, Problems>,
    origin: String,
    (earlier, or_last_good): (Option<Layers>, bool),
    warnings: &mut Problems,
) -> Result<(Layers, Option<Refusal>)> {
    let Some(earlier) = earlier else { return Ok((Layers::of(&origin, read?), None)) };
    // Files that are as they were have been accepted, whatever was applied after them.
    let policy = read.and_then(|policy| match earlier.live.refuse_to_shrink(&earlier.base, &policy) {
        Err(why) if origin != earlier.origin && or_last_good => Err(why),
        Err(_) if origin != earlier.origin => {
            warn!("the files have lost more than a fifth of the subscribers; `run --or-last-good` would refuse them");
            Ok(policy)
        }
        _ => Ok(policy),
    });
    match policy {
        Ok(policy) => Ok((earlier.carried_to(&origin, &policy, warnings), None)),
        Err(problems) if or_last_good => {
            journal::problems(&problems);
            error!(
                "the files are refused, so the last good policy is enforced: mend them, and apply the policy"
            );
            Ok((earlier, Some(Refusal::of(&problems.into(), true))))
        }
        Err(problems) => Err(problems.into()),
    }
}
