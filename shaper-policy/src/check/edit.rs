//! Changes to one rule, subscriber or pool. Each gives a new policy and leaves the old one as it was.

use std::{collections::HashSet, sync::Arc};

use serde_json::{Value as Json, json};

use super::{
    hidden, overrides, placement, pools, references,
    references::References,
    shares,
    shares::{IdleRequests, ShareRequest},
};
use crate::{
    model::{
        limits::MAX_RULES,
        policy::{Exception, Policy, PolicyEntry},
        pool::Pool,
        rule::{ListSource, Rule},
        schedule::Target,
        subject::{POOL_PREFIX, Subject},
        subscribers::{SubscriberFile, misplaced},
    },
    refuse,
    syntax::{
        fields::{Fields, Patch},
        files::{Files, Missing, Provenance},
        problems::{Fault, Place, Problems},
        quantity::Rate,
        sides::SidedRate,
    },
};

/// A changed policy, with warnings about the change.
pub type Edited = Result<(Policy, Problems), Problems>;

impl Policy {
    /// `files` holds the lists that the patch names.
    pub fn set(&self, name: &str, patch: &Patch, files: &Files) -> Edited {
        let (_, patch) = self.spell_out(name, patch)?;
        let (mut policy, mut problems) = self.with_files(files)?;
        if let Some(plan) = self.plan_meant(name)? {
            policy.set_plan(plan, &patch, &mut problems)?;
            return policy.finish(self, problems);
        }
        match self.target(name)? {
            Subject::Pool(index) => policy.set_pool(index, &patch, &mut problems)?,
            Subject::Entry(entry, _) => match self.roster.index_of(entry.name) {
                Some(index) => policy.set_subscriber(index, &patch, &mut problems)?,
                None => policy.set_rule(self.existing_rule(entry.name)?, &patch, &mut problems)?,
            },
        }
        policy.finish(self, problems)
    }

    pub(super) fn patch_subscriber(
        &mut self,
        index: usize,
        patch: &Patch,
        problems: &mut Problems,
    ) -> Result<(), Problems> {
        let name = self.roster.subscribers[index].name.clone();
        let own = self.exceptions.get(&index).map(|it| it.own.clone()).unwrap_or_default();
        let own = patched_by_side(&own, patch).map_err(Problems::of)?;
        self.make_exception(index, own)
            .map_err(|(_, why)| Problems::of(format!("subscriber `{name}`: {why}")))?;
        References::of(self, Provenance::New).check_subscriber(index, || Place::NOWHERE, problems);
        Ok(())
    }

    /// A rate that was set earlier goes before a new plan's, and may well be lower.
    fn warn_of_own_rates(&self, index: usize, patch: &Patch, problems: &mut Problems) {
        let name = &self.roster.subscribers[index].name;
        let own = self.exceptions.get(&index).map(|it| it.own.entries()).unwrap_or_default();
        for (key, rate) in own.iter().filter(|it| !patch.0.contains_key(it.0)) {
            if ["rate", "download", "upload"].contains(key) {
                let rate = crate::diff::plain(rate);
                let advice = format!(
                    "`{name}` keeps its {key} of {rate}, and not the plan's; `--unset {key}` ends that"
                );
                problems.warn(Place::NOWHERE, advice);
            }
        }
    }

    fn set_subscriber(
        &mut self,
        index: usize,
        patch: &Patch,
        problems: &mut Problems,
    ) -> Result<(), Problems> {
        self.patch_subscriber(index, patch, problems)?;
        let name = &self.roster.subscribers[index].name;
        self.warn_of_lowered_minimum(index, problems);
        let (row, place) = (self.stated_in_files(index), self.roster.place_of(index));
        let source = if place.file.is_some() { "here" } else { "[[subscribers]]" };
        for (field, _) in
            row.entries().iter().filter(|it| patch.0.get(it.0).is_some_and(Json::is_null))
        {
            let advice = format!(
                "`{name}` has its `{field}` from {source}: edit the file and apply the policy"
            );
            problems.warn(place.clone(), advice);
        }
        self.warn_of_minimum(self.subscriber(index), problems);
        if patch.0.contains_key("plan") {
            self.warn_of_own_rates(index, patch, problems);
        }
        if patch.0.contains_key("suspended") && self.subscriber(index).config.is_suspended() {
            overrides::note_ways_past_suspension(&self.rules, problems);
        }
        Ok(())
    }

    fn set_rule(
        &mut self,
        index: usize,
        patch: &Patch,
        problems: &mut Problems,
    ) -> Result<(), Problems> {
        let old = self.rules[index].clone();
        let mut fields = patch.applied_to(&old.fields).map_err(Problems::of)?;
        let rates = [fields.rate, fields.egress_rate.or(fields.rate)];
        if let Some(why) =
            keeps_minimums(patch).then(|| fields.lower_minimums(rates, false)).flatten()
        {
            problems.warn(Place::NOWHERE, format!("rule `{}`: {why}", old.name));
        }
        self.rules[index] = self.check_rule(&old.name, fields, problems)?;
        let (new, role) = (&self.rules[index], |it: &Rule| (it.config.action, it.config.observe));
        if old.conditions != new.conditions || role(&old) != role(new) {
            self.warn_of_rule(index, problems);
        }
        self.warn_of_minimum(new.entry(), problems);
        if let Some(rate) = new.fields.rate.filter(|_| patch.0.contains_key("rate")) {
            self.warn_of_lower_pool(new, rate, problems);
        }
        Ok(())
    }

    /// Warns that a rule's new `rate` cannot be reached in either direction, since a pool above has less.
    fn warn_of_lower_pool(&self, rule: &Rule, rate: Rate, problems: &mut Problems) {
        let own = self.pool_of(&rule.config);
        let mut pools = own.into_iter().flat_map(|it| self.lineage(it)).map(|it| &self.pools[it]);
        let is_lower = |it: &Rate| it.unit == rate.unit && it.per_second() < rate.per_second();
        if let Some(Pool { name, .. }) = pools.find(|pool| pool.rates.iter().all(is_lower)) {
            let cause =
                format!("rule `{}` cannot reach {rate}, since pool `{name}` has less", rule.name);
            problems.warn(
                Place::NOWHERE,
                format!("{cause}: raise that with `shaper set {POOL_PREFIX}{name}`"),
            );
        }
    }

    fn set_pool(
        &mut self,
        index: usize,
        patch: &Patch,
        problems: &mut Problems,
    ) -> Result<(), Problems> {
        let mut fields = self.pools[index].fields.clone();
        let said = |why| Problems::of(format!("pool `{}`: {why}", self.pools[index].name));
        patch.0.iter().try_for_each(|(key, json)| fields.set(key, json)).map_err(said)?;
        if let Some(node) = self.nodes.get(&self.pools[index].name) {
            let own = json!(fields);
            for (key, value) in node.beside(|key| own.get(key).is_some()) {
                fields.set(key, &value).map_err(said)?;
                let name = &self.pools[index].name;
                let advice = format!(
                    "pool `{name}` has its `{key}` from its network: edit the file and apply the policy"
                );
                problems.warn(Place::NOWHERE, advice);
            }
        }
        let name = self.pools[index].name.clone();
        if let Some(why) = keeps_minimums(patch).then(|| fields.fit_minimums()).flatten() {
            problems.warn(Place::NOWHERE, format!("pool `{name}`: {why}"));
        }
        let pools = pools::with_fields(self, [(index, fields)])?;
        let old = std::mem::replace(&mut self.pools, pools);
        self.review_schedules(&Target::Pool(name), patch, problems);

        let (pool, mut idle) = (&self.pools[index], IdleRequests::default());
        let has_stopped_sharing = old[index].is_fair() && !pool.is_fair();
        idle.warn(self, &ShareRequest::of_pool(pool), |_| Place::NOWHERE, problems);
        // Pools below it may inherit its rates, so all pools are checked again. Its rules and
        // subscribers may be many, and are checked only if its unit or `fair` has changed.
        let concerns_entries = has_stopped_sharing || old[index].unit() != pool.unit();
        let entries = concerns_entries.then(|| self.entries().map(ShareRequest::of_entry));
        for request in
            self.pools.iter().map(ShareRequest::of_pool).chain(entries.into_iter().flatten())
        {
            request.check(self, |_| Place::NOWHERE, problems);
            if has_stopped_sharing && request.is_in(pool) {
                idle.warn(self, &request, |_| Place::NOWHERE, problems);
            }
        }
        let request = ShareRequest::of_pool(pool);
        let is_affected =
            |other: usize| request.is_below(self, other) || old[other] != self.pools[other];
        shares::warn_of_overcommitment(self, is_affected, |_| Place::NOWHERE, problems);
        Ok(())
    }

    pub(super) fn warn_of_minimum(&self, entry: PolicyEntry, problems: &mut Problems) {
        let request = ShareRequest::of_entry(entry);
        if request.has_minimum() {
            let is_its = |pool: usize| request.is_below(self, pool);
            shares::warn_of_overcommitment(self, is_its, |_| Place::NOWHERE, problems);
        }
    }

    /// With no `before`, [`placement::insert`] finds its place. Adding it again changes nothing.
    pub fn add(&self, name: &str, fields: Fields, before: Option<&str>, files: &Files) -> Edited {
        let (mut policy, mut problems) = self.with_files(files)?;
        let position = before.map(|before| self.existing_rule(before)).transpose()?;
        if let Some(index) = self.rule_index(name)
            && self.rules[index].fields == fields
            && position.is_none_or(|position| index < position)
        {
            return policy.finish(self, problems);
        }
        if self.rule_index(name).or(self.roster.index_of(name)).is_some() {
            refuse!("`{name}` exists already: change it with `shaper set`");
        }
        if self.rules.len() >= MAX_RULES {
            refuse!("the policy is at the limit of {MAX_RULES} rules");
        }
        let rule = policy.check_rule(name, fields, &mut problems)?;
        let index = match position {
            Some(index) => {
                policy.rules.insert(index, rule);
                index
            }
            None => placement::insert(&mut policy.rules, rule),
        };
        policy.warn_of_rule(index, &mut problems);
        policy.warn_of_minimum(policy.rules[index].entry(), &mut problems);
        policy.finish(self, problems)
    }

    pub fn remove(&self, name: &str) -> Edited {
        let mut policy = self.clone();
        policy.rules.remove(self.existing_rule(name)?);
        policy.forget_unused_files();
        Ok((policy, Problems::default()))
    }

    fn finish(mut self, before: &Self, mut problems: Problems) -> Edited {
        self.forget_unused_files();
        // Only conditions add much to the compiled size, so a change of rate skips this slow check.
        let [old, new] = [before, &self].map(|it| it.rules.iter().map(|rule| &rule.conditions));
        if !old.eq(new) {
            references::check_size(&self, Place::NOWHERE, &mut problems);
        }
        problems.finish(self)
    }

    fn existing_rule(&self, name: &str) -> Result<usize, Problems> {
        self.entry(name)?;
        let advice = || {
            Problems::of(format!(
                "`{name}` is a subscriber, not a rule: see `shaper subscriber --help`"
            ))
        };
        self.rule_index(name).ok_or_else(advice)
    }

    fn check_rule(
        &mut self,
        name: &str,
        fields: Fields,
        problems: &mut Problems,
    ) -> Result<Arc<Rule>, Problems> {
        let (files, lists) = (&mut self.files, &mut self.lists);
        let source =
            ListSource { files, lists, missing: Missing::Refuse, provenance: Provenance::New };
        let rule = Rule::check(name, fields, source, |_| Place::NOWHERE, problems);
        let rule = rule.ok_or_else(|| problems.clone().sorted())?;
        References::of(self, Provenance::New).check_rule(&rule, |_| Place::NOWHERE, problems);
        Ok(Arc::new(rule))
    }

    fn warn_of_rule(&self, index: usize, problems: &mut Problems) {
        hidden::warn_around(&self.rules, index, problems);
        placement::warn_of_conflicts(&self.rules, index, problems);
        overrides::warn(&self.roster, &self.rules[index..=index], |_| Place::NOWHERE, problems);
        references::warn_of_unknown_interfaces(self, &self.rules[index], &Place::NOWHERE, problems);
    }

    /// A list has one text for all the rules that name it, so a new text reaches them all.
    fn with_files(&self, files: &Files) -> Edited {
        let (mut policy, mut problems) = (self.clone(), Problems::default());
        for (path, file) in
            files.0.iter().filter(|(path, file)| self.files.0.get(*path) != Some(file))
        {
            if self.roster.tables.iter().flat_map(SubscriberFile::paths).any(|it| it == path) {
                refuse!("{} holds subscribers: apply the policy to read it again", path.display());
            }
            policy.files.0.insert(path.clone(), file.clone());
            policy.lists.0.remove(path);
            for (index, rule) in self.rules.iter().enumerate() {
                if rule.fields.lists().any(|list| list == path) {
                    policy.rules[index] =
                        policy.check_rule(&rule.name, rule.fields.clone(), &mut problems)?;
                }
            }
        }
        Ok((policy, problems))
    }

    pub(super) fn make_exception(&mut self, index: usize, own: Fields) -> Result<(), Fault> {
        if let Some(fault) = misplaced(&own).next() {
            return Err(fault);
        }
        let (subscriber, stated) = (&self.roster.subscribers[index], self.stated_in_files(index));
        let exception = Exception::new(own, |own| self.service_with(subscriber, own))?;
        if subscriber.service.is_some() && exception.own.or(&stated) == stated {
            self.exceptions.remove(&index);
        } else {
            self.exceptions.insert(index, Arc::new(exception));
        }
        Ok(())
    }

    pub(super) fn forget_unused_files(&mut self) {
        let lists = self.rules.iter().flat_map(|rule| rule.fields.lists());
        let used: HashSet<_> =
            lists.chain(self.roster.tables.iter().flat_map(SubscriberFile::paths)).collect();
        self.files.0.retain(|path, _| used.contains(path));
        self.lists.0.retain(|path, _| used.contains(path));
    }
}

/// For a subscriber or a plan. A `rate` in the patch replaces the keys of both sides.
pub(super) fn patched_by_side(fields: &Fields, patch: &Patch) -> Result<Fields, String> {
    let mut fields = patch.applied_to(fields)?;
    fields.split_into_sides(|SidedRate { both: (both, rate), own }, side| match own[side] {
        (key, own) if patch.0.contains_key(key) => own,
        _ if both == "min_rate" && patch.0.get(both).is_some_and(Json::is_null) => None,
        (_, own) => rate.or(own),
    });
    if keeps_minimums(patch) {
        fields.lower_minimums(fields.rates().by_side(), true);
    }
    Ok(fields)
}

/// A minimum that is asked for is refused if it is too high. Any other follows its rate down.
fn keeps_minimums(patch: &Patch) -> bool {
    !patch.0.keys().any(|key| key.starts_with("min_"))
}
