//! How a request changes the desired state, and what it is told. Nothing here has side effects.

#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use shaper_policy::{
    Policy, Source,
    check::subscriber_spec::SubscriberSpec,
    diff, refuse,
    syntax::{
        fields::{Fields, Patch},
        files::{Files, Missing},
        problems::{Place, Problems},
        quantity::Time,
    },
};

use super::{
    containers::{self, ContainerEdit},
    outcome::{Edited, Effect},
};
use crate::state::{
    desired::{DesiredState, Layers, Temporary},
    policy_store,
};

/// Enough for a script that is working; a bound for one that has run away.
const MAX_TEMPORARY: usize = 1000;

pub enum Edit {
    Policy(PolicyEdit),
    /// Containers lie beside the policy: no deadline or confirmation applies to them.
    Containers(ContainerEdit),
}

impl From<PolicyEdit> for Edit {
    fn from(edit: PolicyEdit) -> Self {
        Self::Policy(edit)
    }
}

pub enum PolicyEdit {
    Set {
        name: String,
        patch: Patch,
        files: Files,
        lasts: Option<Time>,
    },
    Add {
        name: String,
        fields: Box<Fields>,
        files: Files,
        before: Option<String>,
        lasts: Option<Time>,
    },
    Remove {
        name: String,
    },
    AddSubscriber {
        name: String,
        spec: Box<SubscriberSpec>,
        replaces: bool,
    },
    RemoveSubscriber {
        name: String,
    },
    Apply(Source, Reload),
    /// It takes `[daemon]` and `[fleet]` as they are, and may not ask for others.
    ApplyFromFleet(Source, Reload),
    Confirm,
}

/// How a policy replaces the running one.
#[derive(Clone, Copy, Default)]
pub struct Reload {
    /// Even if it has lost many subscribers.
    pub force: bool,
    pub discard_live: bool,
    /// The daemon was started with it, so a restart with it is to count as unchanged.
    pub is_own_file: bool,
}

impl Reload {
    fn layers(
        self,
        old: &Layers,
        (filed, mut warnings): (Policy, Problems),
    ) -> Result<(Layers, Problems), Problems> {
        if !self.force {
            old.live.refuse_to_shrink(&old.base, &filed)?;
        }
        let origin = if self.is_own_file { &policy_store::digest(&filed) } else { &old.origin };
        if self.discard_live {
            old.live.warn_of_discarding(&old.base, &filed, &mut warnings);
            return Ok((Layers::of(origin, filed), warnings));
        }
        Ok((old.carried_to(origin, &filed, &mut warnings), warnings))
    }
}

impl PolicyEdit {
    pub fn applied_to(
        &self,
        before: &DesiredState,
        confirm_within: Option<Time>,
        now: Duration,
    ) -> Result<Edited, Problems> {
        if let Self::Set { name, .. } | Self::Add { name, .. } | Self::Remove { name } = self {
            containers::refuse_to_edit(before.policy(), name)?;
        }
        if matches!(self, Self::Add { .. } | Self::AddSubscriber { .. })
            && before.layers.base.interfaces.is_empty()
        {
            refuse!("the policy names no interface: apply one that does");
        }
        let (layers, mut warnings) = self.layers(&before.layers, now)?;
        if let Some(setting) = before.policy().fixed_difference(&layers.effective) {
            return Err(needs_a_restart(setting));
        }
        if layers.deadlines().count() > MAX_TEMPORARY {
            refuse!("there are {MAX_TEMPORARY} temporary changes, which is the limit");
        }
        let mut effects = self.effects(&before.layers, &layers);
        let mut fallback = before.fallback.clone();
        if let Self::Confirm = self {
            effects.extend(fallback.take().map(|_| Effect::Confirmed));
        } else if let Some(Time(within)) = confirm_within.filter(|_| !effects.is_empty()) {
            let earliest = fallback.map_or_else(|| before.layers.clone(), |(earliest, _)| earliest);
            fallback = Some((earliest, now + within));
        } else if fallback.is_some() && !effects.is_empty() {
            warnings.warn(
                Place::NOWHERE,
                "an earlier change awaits `shaper confirm`; without it, this is undone too",
            );
        }
        let desired = before.with_layers(layers, fallback);
        containers::pass_on_new_warnings(before.policy(), &desired, &mut warnings);
        Ok(Edited { desired, effects, warnings })
    }

    fn layers(&self, old: &Layers, now: Duration) -> Result<(Layers, Problems), Problems> {
        let (mut expiries, mut temporary) = (old.expiries.clone(), old.temporary.clone());
        let (name, (base, warnings)) = match self {
            Self::Set { name, patch, files, lasts: Some(Time(lasts)) } => {
                let (name, patch) = &old.effective.intended_change(name, patch)?;
                let ((name, patch), files) = (old.effective.spell_out(name, patch)?, files.clone());
                return with_temporary(old, Temporary { name, patch, files, until: now + *lasts });
            }
            Self::Set { name, patch, files, lasts: None } => {
                let (name, patch) = &old.effective.intended_change(name, patch)?;
                let (target, Patch(keys)) = old.effective.spell_out(name, patch)?;
                for change in temporary.iter_mut().filter(|change| change.name == target) {
                    change.patch.0.retain(|key, _| !keys.contains_key(key));
                }
                let (base, mut warnings) = old.base.set(name, patch, files)?;
                // Warnings are about what will be in force.
                if temporary.iter().any(|change| change.name == target)
                    && let Ok((_, in_force)) = old.effective.set(name, patch, files)
                {
                    warnings = in_force;
                }
                (target, (base, warnings))
            }
            Self::Add { name, fields, files, before, lasts } => {
                let (base, mut warnings) =
                    old.base.add(name, Fields::clone(fields), before.as_deref(), files)?;
                let is_for_good =
                    expiries.remove(name).is_none() && old.base.rule_index(name).is_some();
                match lasts {
                    Some(_) if is_for_good => warnings.warn(
                        Place::NOWHERE,
                        format!("`{name}` is there for good, and stays: to give it an end, remove it first"),
                    ),
                    lasts => expiries.extend(lasts.map(|Time(lasts)| (name.clone(), now + lasts))),
                }
                (name.clone(), (base, warnings))
            }
            Self::Remove { name } => (name.clone(), old.base.remove(name)?),
            Self::AddSubscriber { name, spec, replaces } => {
                (name.clone(), old.base.add_subscriber(name, spec, *replaces)?)
            }
            Self::RemoveSubscriber { name } => (name.clone(), old.base.remove_subscriber(name)?),
            Self::Apply(source, reload) => {
                return reload.layers(old, source.check(Missing::Refuse)?);
            }
            Self::ApplyFromFleet(source, reload) => {
                return reload.layers(old, source.check_for_node(&old.base)?);
            }
            Self::Confirm => return Ok((old.clone(), Problems::default())),
        };
        // Or they would pass to a pool or a plan that the name has hidden.
        if let Self::Remove { .. } | Self::RemoveSubscriber { .. } = self {
            temporary.retain(|change| change.name != name);
        }
        if let Self::Set { files, .. } | Self::Add { files, .. } = self {
            temporary.iter_mut().for_each(|change| change.files.update_from(files));
        }
        let mut live = old.live.clone();
        Arc::make_mut(&mut live).note(&name, &old.base, &base);
        Ok((Layers::new(&old.origin, (Arc::new(base), live), expiries, temporary), warnings))
    }

    fn effects(&self, old: &Layers, new: &Layers) -> Vec<Effect> {
        let differences = |old, new| diff::between(old, new).into_iter().map(Effect::Policy);
        let mut effects = Vec::from_iter(differences(&old.effective, &new.effective));
        if old.deadlines().eq(new.deadlines()) {
            // A temporary change may hide what has changed under it.
            if effects.is_empty() && !old.temporary.is_empty() {
                effects.extend(differences(&old.base, &new.base));
            }
        } else if let Self::Set { lasts: Some(lasts), .. } | Self::Add { lasts: Some(lasts), .. } =
            self
        {
            effects.push(Effect::Lasts(*lasts));
        } else {
            let stays = |name: &&String| {
                !new.expiries.contains_key(*name) && new.base.rule_index(name).is_some()
            };
            effects.extend(old.expiries.keys().filter(stays).cloned().map(Effect::RuleStays));
            effects.extend(
                (new.temporary.len() < old.temporary.len()).then_some(Effect::TemporaryEnded),
            );
        }
        effects
    }
}

fn with_temporary(old: &Layers, change: Temporary) -> Result<(Layers, Problems), Problems> {
    let (_, warnings) = old.effective.set(&change.name, &change.patch, &change.files)?;
    // One that the new change outlasts and overrides can never show again.
    let is_hidden = |earlier: &Temporary| {
        earlier.name == change.name
            && earlier.until <= change.until
            && earlier.patch.0.keys().all(|key| change.patch.0.contains_key(key))
    };
    let mut temporary = Vec::from_iter(old.temporary.iter().filter(|it| !is_hidden(it)).cloned());
    temporary.push(change);
    let new = Layers::new(
        &old.origin,
        (old.base.clone(), old.live.clone()),
        old.expiries.clone(),
        temporary,
    );
    let is_idle = diff::between(&old.base, &new.effective).is_empty()
        && diff::between(&old.effective, &new.effective).is_empty();
    Ok((if is_idle { old.clone() } else { new }, warnings))
}

pub fn needs_a_restart(setting: &str) -> Problems {
    Problems::of(format!(
        "{setting} cannot change while the daemon runs: restart it with this policy"
    ))
}
