//! Carries live changes to subscribers and plans over to a policy that is read again.
//!
//! It is a three-way merge, field by field. The first live change notes what the files said of that
//! name. A field in which the new files differ from that note is theirs, and any other keeps its live value.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use super::{references::References, subscriber_spec::SubscriberSpec};
use crate::{
    model::{
        limits::MAX_SUBSCRIBERS,
        owners::{self, Clash},
        policy::Policy,
        subject::PLAN_PREFIX,
        subscribers::Origin,
    },
    refuse,
    syntax::{
        fields::{Patch, is_on},
        files::{Files, Provenance},
        problems::{Place, Problems, first_few},
    },
};

const MOST_NAMED: usize = 5;
const RATES: [&str; 4] = ["download", "upload", "min_download", "min_upload"];

/// The keys of a subscriber or a plan, with none from a plan or a section.
type Keys = Map<String, Json>;

/// What the files said of each subscriber and `plan:NAME` that has been changed since: `None` if they lacked it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LiveChanges(BTreeMap<String, Option<Keys>>);

/// How many subscribers and plans differ from their files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LiveCounts {
    pub changed: usize,
    pub added: usize,
    pub removed: usize,
    pub plans: usize,
}

/// One subscriber or plan: what the files said, what it is live, and what the files say now.
struct Versions<'a> {
    was: Option<&'a Keys>,
    live: Option<Keys>,
    filed: Option<Keys>,
}

/// Subscribers that are removed, or that are put in whole.
type Replacements = BTreeMap<String, Option<SubscriberSpec>>;

impl LiveChanges {
    /// For a policy that was saved with no notes, and has grown from the one `filed`.
    pub fn between(filed: &Policy, live: &Policy) -> Self {
        let excepted = live.exceptions.keys().map(|index| &live.roster.subscribers[*index].name);
        let mut changes = Self::default();
        excepted.chain(&live.roster.displaced).for_each(|name| changes.note(name, filed, live));
        changes
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Call it for each edit of `name`. It ignores rules and pools.
    pub fn note(&mut self, name: &str, before: &Policy, after: &Policy) {
        let was = self.0.remove(name).unwrap_or_else(|| before.keys_of(name));
        if was != after.keys_of(name) {
            self.0.insert(name.into(), was);
        }
    }

    /// Refuses `next` in place of `live`, if it has lost as many subscribers as an export that failed would.
    pub fn refuse_to_shrink(&self, live: &Policy, next: &Policy) -> Result<(), Problems> {
        const HARMLESS: usize = 10;
        const MOST_OF_ALL: usize = 5;
        let lost = live.roster.subscribers.iter().filter(|it| {
            it.origin != Origin::Unlisted
                && next.roster.index_of(&it.name).is_none()
                && self.0.get(&it.name) != Some(&None)
        });
        let (lost, all) = (lost.count(), live.roster.count());
        if lost > HARMLESS && lost * MOST_OF_ALL > all {
            let advice = "if the export is whole, apply it with --force";
            refuse!(
                "this would remove {lost} of the {all} subscribers, which is more than a fifth: {advice}"
            );
        }
        Ok(())
    }

    pub fn count(&self, policy: &Policy) -> LiveCounts {
        let mut counts = LiveCounts::default();
        for (name, was) in &self.0 {
            *match (was, policy.roster.index_of(name)) {
                (None, _) => &mut counts.added,
                (_, Some(_)) => &mut counts.changed,
                _ if policy.keys_of(name).is_some() => &mut counts.plans,
                _ => &mut counts.removed,
            } += 1;
        }
        counts
    }

    /// What is left of a temporary change, which lay over `live`. `None` unless it is one of a subscriber
    /// or a plan that `filed` or a live `add` still has.
    pub fn carry_patch(
        &self,
        (name, patch): (&str, &Patch),
        live: &Policy,
        filed: &Policy,
    ) -> Option<Patch> {
        let base = live.keys_of(name)?;
        let (was, filed) =
            (self.0.get(name).map_or(Some(&base), Option::as_ref), filed.keys_of(name));
        let versions = Versions { was, live: None, filed };
        // A file that only catches up with a lasting change ends no boost.
        let stays = |key: &str| {
            versions.filed.as_ref().is_none_or(|filed| {
                !versions.has_file_changed(key) || filed.get(key) == base.get(key)
            })
        };
        let kept = by_side(patch).into_iter().filter(|(key, _)| stays(key));
        Some(Patch(kept.collect()))
    }

    /// Gives `filed` with the changes that stay, and the notes of those. It warns of each that ends.
    pub fn carry(&self, live: &Policy, filed: &Policy, problems: &mut Problems) -> (Policy, Self) {
        let (mut patches, mut replacements, mut overruled) =
            (Vec::new(), Replacements::new(), Vec::new());
        for (name, was) in &self.0 {
            let versions = Versions {
                was: was.as_ref(),
                live: live.live_keys_of(name, was.as_ref()),
                filed: filed.keys_of(name),
            };
            let (kept, is_overruled) = versions.merge();
            overruled.extend(is_overruled.then_some(name));
            match (kept, versions.filed) {
                (None, None) => {}
                (None, Some(_)) => drop(replacements.insert(name.clone(), None)),
                (Some(kept), filed) => {
                    let mut patch = changes(filed.as_ref().unwrap_or(&Keys::new()), &kept);
                    // A live plan goes before the row, so a live value counts even if the row has it too.
                    if patch.contains_key("plan") {
                        let own = live.own_keys_of(name).into_iter();
                        patch.extend(own.filter(|(key, value)| kept.get(key) == Some(value)));
                    }
                    let needs_no_row = |(key, value): (&String, &Json)| {
                        value.is_null() || SubscriberSpec::is_of_identity(key)
                    };
                    if !name.starts_with(PLAN_PREFIX) && patch.iter().any(needs_no_row) {
                        let mut spec = SubscriberSpec::default();
                        match kept.iter().try_for_each(|(key, json)| spec.set(key, json)) {
                            Ok(()) => drop(replacements.insert(name.clone(), Some(spec))),
                            Err(why) => warn_of_end(name, &why, problems),
                        }
                    } else if !patch.is_empty() {
                        patches.push((name, Patch(patch)));
                    }
                }
            }
        }
        if let Some(names) = first_few(overruled, MOST_NAMED, |it| format!("`{it}`")) {
            problems.warn(
                Place::NOWHERE,
                format!("the files have changed these too, and win over the live changes: {names}"),
            );
        }
        let mut policy = filed.with_replacements(replacements, problems);
        for (name, patch) in patches {
            policy.set_what_fits(name, patch, problems);
        }
        let mut notes = Self::default();
        self.0.keys().for_each(|name| notes.note(name, filed, &policy));
        (policy, notes)
    }

    /// Warns that they all end, as `filed` takes the place of `live`.
    pub fn warn_of_discarding(&self, live: &Policy, filed: &Policy, problems: &mut Problems) {
        let ended = self.0.keys().filter(|name| live.keys_of(name) != filed.keys_of(name));
        if let Some(names) = first_few(ended, MOST_NAMED, |it| format!("`{it}`")) {
            problems
                .warn(Place::NOWHERE, format!("the live changes to these are discarded: {names}"));
        }
    }
}

impl Versions<'_> {
    /// The keys that it is to have, or `None` if it is not to be. Also tells whether the files have
    /// overruled a live change.
    fn merge(&self) -> (Option<Keys>, bool) {
        match (self.was, &self.live, &self.filed) {
            (None, live, None) => (live.clone(), false),
            (Some(_), live, None) => (None, live.is_some()),
            (was, None, Some(filed)) if was == Some(filed) => (None, false),
            (_, None, filed) => (filed.clone(), true),
            (was, Some(live), Some(filed)) => {
                let (mut kept, mut is_overruled) = (filed.clone(), false);
                for (key, value) in changes(was.unwrap_or(&Keys::new()), live) {
                    if self.has_file_changed(&key) {
                        is_overruled |=
                            filed.get(&key).is_some_and(|it| *it != value) && value != false;
                    } else if value.is_null() {
                        kept.shift_remove(&key);
                    } else {
                        kept.insert(key, value);
                    }
                }
                (Some(kept), is_overruled)
            }
        }
    }

    fn has_file_changed(&self, key: &str) -> bool {
        let Some(filed) = &self.filed else { return false };
        match self.was {
            Some(was) => was.get(key) != filed.get(key),
            // The first row of a subscriber that was added says who it is, and what it has bought.
            None => {
                filed.get(key).is_some_and(|it| *it != false)
                    || SubscriberSpec::is_of_identity(key)
                    || (RATES.contains(&key) && filed.contains_key("plan"))
                    || (key == "plan" && filed.contains_key("download"))
            }
        }
    }
}

/// The patch that makes `new` of `old`.
fn changes(old: &Keys, new: &Keys) -> Keys {
    let keys = old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key));
    keys.map(|key| (key.clone(), new.get(key).cloned().unwrap_or_default())).collect()
}

/// With the keys of both sides in place of `rate` and `min_rate`.
fn by_side(Patch(patch): &Patch) -> Keys {
    let mut keys = patch.clone();
    for (both, sides) in ["rate", "min_rate"].into_iter().zip(RATES.chunks(2)) {
        if let Some(value) = keys.shift_remove(both) {
            for side in sides {
                keys.entry(*side).or_insert(value.clone());
            }
        }
    }
    keys
}

fn warn_of_end(name: &str, why: &str, problems: &mut Problems) {
    problems.warn_with(|| {
        (Place::NOWHERE, format!("a live change to `{name}` no longer fits, and ends: {why}"))
    });
}

impl Policy {
    /// Whether a change to this name is one that a reload keeps.
    pub fn is_subscriber_or_plan(&self, name: &str) -> bool {
        self.roster.index_of(name).is_some() || matches!(self.plan_meant(name), Ok(Some(_)))
    }

    fn keys_of(&self, name: &str) -> Option<Keys> {
        let Some(index) = self.roster.index_of(name) else {
            return Some(self.plans[self.plan_meant(name).ok()??].clone().into());
        };
        let (subscriber, service) = (&self.roster.subscribers[index], self.service(index));
        let mut keys = Keys::from(service.written.clone().by_side());
        keys.extend(self.identity(subscriber).into_iter().map(|(key, json)| (key.into(), json)));
        // An empty cell and a `no` say the same.
        keys.insert("suspended".into(), is_on(service.fields.suspended).into());
        Some(keys)
    }

    /// A suspension that comes from a plan or a section is no live change, and must not become one.
    fn live_keys_of(&self, name: &str, was: Option<&Keys>) -> Option<Keys> {
        let mut keys = self.keys_of(name)?;
        let index = self.roster.index_of(name);
        if let Some(index) = index.filter(|it| self.service(*it).written.suspended.is_none()) {
            let has_row = self.roster.subscribers[index].service.is_some();
            match was.filter(|_| has_row) {
                Some(was) => keys.insert("suspended".into(), was.get("suspended")?.clone()),
                None => keys.shift_remove("suspended"),
            };
        }
        Some(keys)
    }

    /// Those that lie over its row.
    fn own_keys_of(&self, name: &str) -> Keys {
        let exception = self.roster.index_of(name).and_then(|index| self.exceptions.get(&index));
        exception.map(|it| Keys::from(it.own.clone())).unwrap_or_default()
    }

    /// A plan or a pool that has gone must not take a suspension with it.
    fn set_what_fits(&mut self, name: &str, Patch(patch): Patch, problems: &mut Problems) {
        let Err(why) = self.set_in_place(name, &Patch(patch.clone())) else { return };
        warn_of_end(name, &why.to_string(), problems);
        let smaller: [fn(&str) -> bool; 3] =
            [|key| key != "plan", |key| key != "pool", |key| key == "suspended"];
        for stays in smaller {
            let rest = patch.clone().into_iter().filter(|(key, _)| stays(key));
            if self.set_in_place(name, &Patch(rest.collect())).is_ok() {
                break;
            }
        }
    }

    fn set_in_place(&mut self, name: &str, patch: &Patch) -> Result<(), Problems> {
        let Some(index) = self.roster.index_of(name) else {
            return self.set(name, patch, &Files::default()).map(|it| *self = it.0);
        };
        // In place, since a copy of the policy for each of thousands would take seconds.
        let (before, mut found) = (self.exceptions.get(&index).cloned(), Problems::default());
        let outcome =
            self.patch_subscriber(index, patch, &mut found).and_then(|()| found.finish(()));
        if outcome.is_err() {
            self.exceptions.remove(&index);
            self.exceptions.extend(before.map(|it| (index, it)));
        }
        outcome.map(drop)
    }

    /// Makes them all at once, and leaves out those that do not fit.
    fn with_replacements(&self, mut all: Replacements, problems: &mut Problems) -> Self {
        while !all.is_empty() {
            match self.try_replacements(&all) {
                Ok(policy) => return policy,
                Err(misfits) => {
                    for (name, why) in misfits {
                        all.remove(&name).inspect(|_| warn_of_end(&name, &why, problems));
                    }
                }
            }
        }
        self.clone()
    }

    /// A failure has some of their names, each with its reason.
    fn try_replacements(&self, all: &Replacements) -> Result<Self, Vec<(String, String)>> {
        let mut roster = self.roster.without_subscribers();
        let (mut exceptions, mut misfits) = (BTreeMap::new(), Vec::new());
        for (old, subscriber) in self.roster.subscribers.iter().enumerate() {
            if !all.contains_key(&subscriber.name) {
                let index = roster.push(subscriber.clone());
                exceptions.extend(self.exceptions.get(&old).map(|it| (index, it.clone())));
            } else if matches!(subscriber.origin, Origin::Row { .. }) {
                roster.displaced.insert(subscriber.name.clone());
            }
        }
        let (first, rules) =
            (roster.subscribers.len(), HashSet::from_iter(self.rules.iter().map(|it| &it.name)));
        for (name, spec) in all.iter().filter_map(|(name, spec)| Some((name, spec.as_ref()?))) {
            let resolved = if rules.contains(name) {
                Err("a rule has that name".into())
            } else if roster.count() >= MAX_SUBSCRIBERS {
                Err("there are too many subscribers".into())
            } else {
                spec.resolve(name, None, &mut roster.tables, self).map_err(|it| it.1)
            };
            match resolved {
                Ok((subscriber, exception)) => {
                    drop(exceptions.insert(roster.push(subscriber), Arc::new(exception)))
                }
                Err(why) => misfits.push((name.clone(), why)),
            }
        }
        let name_of = |index: usize| roster.subscribers[index].name.clone();
        let owners = owners::of_all(&roster.subscribers, |Clash { net, first, second }| {
            misfits.push((
                name_of(first.max(second)),
                format!("`{}` has {net}", name_of(first.min(second))),
            ));
        });
        roster.owners = owners;
        let policy = Self { roster: Arc::new(roster), exceptions, ..self.clone() };
        let mut references = References::of(&policy, Provenance::New);
        for (index, subscriber) in policy.roster.subscribers.iter().enumerate().skip(first) {
            let mut found = Problems::default();
            references.check_subscriber(index, || Place::NOWHERE, &mut found);
            misfits.extend(
                found.finish(()).err().map(|why| (subscriber.name.clone(), why.to_string())),
            );
        }
        if misfits.is_empty() { Ok(policy) } else { Err(misfits) }
    }
}
