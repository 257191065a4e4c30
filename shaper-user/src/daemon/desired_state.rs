//! What the daemon has been asked to enforce, now and after its deadlines. Nothing here has effects.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::policy::{
    Policy, Source, diff,
    syntax::{
        fields::{Fields, Patch},
        files::{Files, Missing},
        problems::{Place, Problems},
        quantity::Time,
    },
};

/// Enough for a script that is working; a bound for one that has run away.
const MAX_TEMPORARY: usize = 1000;

pub enum Edit {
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
    },
    Remove {
        name: String,
    },
    Apply(Source),
    /// It takes `[daemon]` and `[fleet]` as they are, and may not ask for others.
    ApplyFromAfar(Source),
    Confirm,
}

/// What a change has done, or would do.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub changed: bool,
    pub changes: Vec<String>,
    pub warnings: Problems,
    pub dry_run: bool,
    /// The time left to confirm this or an earlier change.
    pub confirm_within_seconds: Option<f64>,
}

impl Outcome {
    pub fn of_a_repeat() -> Self {
        let mut outcome = Self::default();
        outcome.warnings.note(Place::NOWHERE, "this command has come before");
        outcome
    }
}

#[derive(Clone)]
pub struct Temporary {
    pub name: String,
    pub patch: Patch,
    pub files: Files,
    /// On the clock of [`crate::host::uptime`], like every deadline.
    pub until: Duration,
}

/// A lasting policy under temporary changes.
#[derive(Clone)]
pub struct Layers {
    /// The digest of the flags or files that it has grown from. A daemon that is started with
    /// those takes it over.
    pub origin: String,
    pub lasting: Arc<Policy>,
    pub temporary: Vec<Temporary>,
    pub effective: Arc<Policy>,
}

#[derive(Clone)]
pub struct DesiredState {
    pub layers: Layers,
    /// What comes back, and when, unless the changes since are confirmed.
    pub fallback: Option<(Layers, Duration)>,
    /// The id of the fleet's last change. It is saved with that change, so that no crash can come
    /// between making it and knowing of it.
    pub last_command: Option<String>,
}

impl Layers {
    /// A temporary change that no longer fits what lies under it ends.
    pub fn new(origin: &str, lasting: Arc<Policy>, mut temporary: Vec<Temporary>) -> Self {
        let mut effective = lasting.clone();
        temporary.retain(|change| {
            let policy = effective.set(&change.name, &change.patch, &change.files);
            !change.patch.0.is_empty()
                && policy.map(|(policy, _)| effective = Arc::new(policy)).is_ok()
        });
        Self { origin: origin.into(), lasting, temporary, effective }
    }

    fn edited(&self, edit: &Edit, now: Duration) -> Result<(Self, Problems), Problems> {
        let mut temporary = self.temporary.clone();
        let (lasting, warnings) = match edit {
            Edit::Set { name, patch, files, lasts: Some(Time(lasts)) } => {
                let (_, warnings) = self.effective.set(name, patch, files)?;
                // One that the new change outlasts and overrides can never show again.
                let is_overridden =
                    |old: &Temporary| old.patch.0.keys().all(|key| patch.0.contains_key(key));
                temporary.retain(|old| {
                    old.name != *name || old.until > now + *lasts || !is_overridden(old)
                });
                if temporary.len() >= MAX_TEMPORARY {
                    return Err(Problems::of(format!(
                        "there are {MAX_TEMPORARY} temporary changes, which is the limit"
                    )));
                }
                let (name, patch, files) = (name.clone(), patch.clone(), files.clone());
                temporary.push(Temporary { name, patch, files, until: now + *lasts });
                let layers = Self::new(&self.origin, self.lasting.clone(), temporary);
                let is_idle = diff::between(&self.lasting, &layers.effective).is_empty()
                    && diff::between(&self.effective, &layers.effective).is_empty();
                return Ok((if is_idle { self.clone() } else { layers }, warnings));
            }
            Edit::Set { name, patch, files, lasts: None } => {
                for change in temporary.iter_mut().filter(|change| change.name == *name) {
                    change.patch.0.retain(|key, _| !patch.0.contains_key(key));
                }
                self.lasting.set(name, patch, files)?
            }
            Edit::Add { name, fields, files, before } => {
                self.lasting.add(name, Fields::clone(fields), before.as_deref(), files)?
            }
            Edit::Remove { name } => self.lasting.remove(name)?,
            Edit::Apply(source) => {
                temporary.clear();
                source.check(Missing::Refuse)?
            }
            Edit::ApplyFromAfar(source) => {
                temporary.clear();
                source.check_for_node(&self.lasting)?
            }
            Edit::Confirm => return Ok((self.clone(), Problems::default())),
        };
        if let Edit::Set { files, .. } | Edit::Add { files, .. } = edit {
            temporary.iter_mut().for_each(|change| change.files.update_from(files));
        }
        Ok((Self::new(&self.origin, Arc::new(lasting), temporary), warnings))
    }

    fn deadlines(&self) -> impl Iterator<Item = Duration> {
        self.temporary.iter().map(|change| change.until)
    }
}

impl DesiredState {
    pub fn new(origin: &str, policy: Policy) -> Self {
        Self {
            layers: Layers::new(origin, Arc::new(policy), Vec::new()),
            fallback: None,
            last_command: None,
        }
    }

    pub fn policy(&self) -> &Arc<Policy> {
        &self.layers.effective
    }

    pub fn edited(
        &self,
        edit: &Edit,
        confirm_within: Option<Time>,
        now: Duration,
    ) -> Result<(Self, Outcome), Problems> {
        let (layers, mut warnings) = self.layers.edited(edit, now)?;
        let (old, new) = (&self.layers, &layers);
        if let Some(setting) = old.effective.fixed_difference(&new.effective) {
            return Err(needs_a_restart(setting));
        }
        let mut changes = diff::between(&old.effective, &new.effective);
        if !old.deadlines().eq(new.deadlines()) {
            match edit {
                Edit::Set { lasts: Some(lasts), .. } => {
                    changes.push(format!("this lasts for {lasts}"))
                }
                _ => changes.push("a temporary change has ended".into()),
            }
        } else if changes.is_empty() && !old.temporary.is_empty() {
            changes = diff::between(&old.lasting, &new.lasting);
        }

        let mut fallback = self.fallback.clone();
        if let Edit::Confirm = edit {
            changes.extend(fallback.take().map(|_| "confirmed".into()));
        } else if let Some(Time(within)) = confirm_within.filter(|_| !changes.is_empty()) {
            fallback = Some((
                fallback.map_or_else(|| old.clone(), |(earliest, _)| earliest),
                now + within,
            ));
        } else if fallback.is_some() && !changes.is_empty() {
            warnings.warn(
                Place::NOWHERE,
                "an earlier change awaits `shaper confirm`; without it, this is undone too",
            );
        }
        let desired = Self { layers, fallback, last_command: self.last_command.clone() };
        let confirm_within_seconds = desired.seconds_to_confirm(now);
        Ok((
            desired,
            Outcome {
                changed: !changes.is_empty(),
                changes,
                warnings,
                dry_run: false,
                confirm_within_seconds,
            },
        ))
    }

    pub fn seconds_to_confirm(&self, now: Duration) -> Option<f64> {
        self.fallback.as_ref().map(|(_, deadline)| seconds_until(*deadline, now))
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.layers.deadlines().chain(self.fallback.as_ref().map(|(_, deadline)| *deadline)).min()
    }

    pub fn is_rolled_back_at(&self, now: Duration) -> bool {
        self.fallback.as_ref().is_some_and(|(_, deadline)| *deadline <= now)
    }

    /// What is left once all deadlines up to `now` have passed.
    pub fn at(&self, now: Duration) -> Self {
        let (layers, fallback) = match &self.fallback {
            Some((layers, deadline)) if *deadline <= now => (layers, None),
            pending => (&self.layers, pending.clone()),
        };
        let temporary =
            layers.temporary.iter().filter(|change| change.until > now).cloned().collect();
        let layers = Layers::new(&layers.origin, layers.lasting.clone(), temporary);
        Self { layers, fallback, last_command: self.last_command.clone() }
    }
}

pub fn needs_a_restart(setting: &str) -> Problems {
    Problems::of(format!(
        "{setting} cannot change while the daemon runs: restart it with this policy"
    ))
}

pub fn seconds_until(deadline: Duration, now: Duration) -> f64 {
    deadline.saturating_sub(now).as_millis() as f64 / 1000.0
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::policy::tests::policy;

    fn start() -> DesiredState {
        DesiredState::new("", policy("[[rule]]\nname = 'a'\nrate = '1mbit'"))
    }

    fn set(
        desired: &DesiredState,
        fields: serde_json::Value,
        lasts: Option<u64>,
        confirm: Option<u64>,
    ) -> (DesiredState, bool) {
        let time = |seconds: Option<u64>| seconds.map(|seconds| Time(Duration::from_secs(seconds)));
        let patch = serde_json::from_value(fields).unwrap();
        let edit =
            Edit::Set { name: "a".into(), patch, files: Files::default(), lasts: time(lasts) };
        let (desired, outcome) = desired.edited(&edit, time(confirm), Duration::ZERO).unwrap();
        (desired, outcome.changed)
    }

    fn fields_at(desired: &DesiredState, seconds: u64) -> serde_json::Value {
        json!(desired.at(Duration::from_secs(seconds)).policy().rules[0].fields)
    }

    #[test]
    fn temporary_changes_end_one_by_one_and_leave_lasting_ones() {
        let (desired, _) = set(&start(), json!({"rate": "2mbit"}), Some(60), None);
        let (desired, _) = set(&desired, json!({"rate": "3mbit"}), Some(10), None);
        let (desired, _) = set(&desired, json!({"overhead": 24}), None, None);
        for (seconds, rate) in [(9, "3 Mbit/s"), (10, "2 Mbit/s"), (60, "1 Mbit/s")] {
            assert_eq!(fields_at(&desired, seconds), json!({"rate": rate, "overhead": 24}));
        }
    }

    #[test]
    fn setting_a_temporary_value_for_good_is_a_change_and_a_repeat_is_none() {
        let (desired, _) = set(&start(), json!({"rate": "2mbit"}), Some(60), None);
        let (desired, changed) = set(&desired, json!({"rate": "2mbit"}), None, None);
        assert!(changed && desired.next_deadline().is_none());
        for (lasts, confirm) in [(None, None), (Some(5), None), (None, Some(5))] {
            let (repeated, changed) = set(&desired, json!({"rate": "2000kbit"}), lasts, confirm);
            assert!(!changed && repeated.next_deadline().is_none());
        }
    }

    #[test]
    fn a_temporary_change_brings_back_no_old_list() {
        let with = |desired: &DesiredState, fields, list: &str, lasts: Option<u64>| {
            let [patch, files] = [fields, json!({"ban": list})];
            let edit = Edit::Set {
                name: "a".into(),
                patch: serde_json::from_value(patch).unwrap(),
                files: serde_json::from_value(files).unwrap(),
                lasts: lasts.map(|seconds| Time(Duration::from_secs(seconds))),
            };
            desired.edited(&edit, None, Duration::ZERO).unwrap().0
        };
        let desired =
            with(&start(), json!({"src_file": "ban", "rate": "2mbit"}), "10.0.0.1", Some(9));
        let desired = with(&desired, json!({"src_file": "ban"}), "10.0.0.2", None);
        assert_eq!(json!(desired.policy().files), json!({"ban": "10.0.0.2"}));
    }

    #[test]
    fn unconfirmed_changes_go_back_to_before_the_first() {
        let (desired, _) = set(&start(), json!({"rate": "2mbit"}), None, Some(10));
        let (desired, _) = set(&desired, json!({"rate": "3mbit"}), None, Some(20));
        assert_eq!(fields_at(&desired, 19), json!({"rate": "3 Mbit/s"}));
        assert_eq!(fields_at(&desired, 20), json!({"rate": "1 Mbit/s"}));
        let (confirmed, _) = desired.edited(&Edit::Confirm, None, Duration::ZERO).unwrap();
        assert_eq!(fields_at(&confirmed, 20), json!({"rate": "3 Mbit/s"}));
    }
}
