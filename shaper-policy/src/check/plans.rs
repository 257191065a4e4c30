//! Reads and changes plans: named sets of fields that many subscribers have in common.

use std::{collections::BTreeMap, sync::Arc};

use super::{edit::patched_by_side, references::References, shares};
use crate::{
    model::{
        policy::{Exception, Policy},
        schedule::Target,
        service::Service,
        subject::PLAN_PREFIX,
        subscribers::misplaced,
    },
    syntax::{
        fields::{Fields, Patch},
        files::Provenance,
        keys::keys,
        problems::{Fault, Place, Problems, fault},
        section::Section,
        values::{List, Name, Net},
    },
};

pub fn read(section: &Section, policy: &mut Policy, problems: &mut Problems) {
    let (name, mut fields) = (section.name(problems), Fields::default());
    section.read_named(|key, json| fields.set(key, json), problems);
    let Some(name) = name else { return };
    let (fields, said) = (fields.by_side(), |why: &str| format!("plan `{name}`: {why}"));
    if let Err((key, why)) = check(&fields) {
        problems.error(section.place_of(key), said(&why));
    }
    let bursts = [("burst_download", fields.burst_download), ("burst_upload", fields.burst_upload)];
    for ((key, burst), rate) in bursts.into_iter().zip(fields.rates().by_side()) {
        if burst.zip(rate).is_some_and(|(burst, rate)| !burst.exceeds(rate)) {
            problems.warn(
                section.place_of(key),
                said(&format!("`{key}` has no effect, since it is not above its rate")),
            );
        }
    }
    if Arc::make_mut(&mut policy.plans).insert(name.clone(), fields).is_some() {
        problems.error(section.place_of("name"), said("the name is taken"));
    }
}

fn check(plan: &Fields) -> Result<(), Fault> {
    if plan.plan.is_some() {
        fault!("plan", "a plan cannot name another: repeat the fields of that one");
    }
    for (minimum, rate) in plan.minimums().by_key().into_iter().zip(plan.rates().by_side()) {
        if let ((key, Some(minimum)), Some(rate)) = (minimum, rate)
            && minimum.exceeds(rate)
        {
            fault!(key, "{key} {minimum} is above its own rate of {rate}: lower the minimum");
        }
    }
    misplaced(plan).next().map_or(Ok(()), Err)
}

/// Also a plan that nobody has yet must name a pool that exists.
pub fn check_pools(sections: &[Section], policy: &Policy, problems: &mut Problems) {
    for section in sections {
        let pool: Option<Name> = section.get("pool", &mut Problems::default());
        if let Some(Err((key, why))) = pool.map(|it| policy.require_pool(&it.0)) {
            problems.error(section.place_of(key), why);
        }
    }
}

keys! {
    struct Suspension {
        allow: List<Net>,
    }
}

pub fn read_suspension(section: &Section, policy: &mut Policy, problems: &mut Problems) {
    let mut keys = Suspension::default();
    section.read(|key, json| keys.set(key, json), problems);
    policy.while_suspended = keys.allow.map(|it| it.0).unwrap_or_default().into();
}

impl Policy {
    pub(super) fn require_pool(&self, name: &str) -> Result<usize, Fault> {
        let missing = || format!("no [[pool]] is named `{name}`; {}", self.suggest_pool(name));
        self.pool_index(name).ok_or_else(|| ("pool", missing()))
    }

    pub(super) fn warn_of_lowered_minimum(&self, index: usize, problems: &mut Problems) {
        if let Some(why) = &self.service(index).warning {
            let name = &self.roster.subscribers[index].name;
            problems.warn_with(|| (Place::NOWHERE, format!("subscriber `{name}`: {why}")));
        }
    }

    /// The plan that `plan:NAME` stands for, unless a rule or a subscriber has that very name.
    pub(super) fn plan_meant<'a>(&self, name: &'a str) -> Result<Option<&'a str>, Problems> {
        let plan = name.strip_prefix(PLAN_PREFIX).filter(|_| self.find_entry(name).is_none());
        plan.map(|plan| self.plan(plan).map(|_| plan)).transpose().map_err(|it| Problems::of(it.1))
    }

    pub(super) fn set_plan(
        &mut self,
        name: &str,
        patch: &Patch,
        problems: &mut Problems,
    ) -> Result<(), Problems> {
        let said = |why: String| Problems::of(format!("plan `{name}`: {why}"));
        let fields = patched_by_side(&self.plans[name], patch).map_err(said)?;
        check(&fields).map_err(|it| said(it.1))?;
        if let Some(Name(pool)) = &fields.pool {
            self.require_pool(pool).map_err(|it| said(it.1))?;
        }
        self.replace_plans([(name.into(), fields)].into()).map_err(said)?;

        // One subscriber stands for all that share its service.
        let mut is_seen = vec![false; self.services.len()];
        let rows = self.roster.summaries.iter().enumerate().filter(|(index, it)| {
            it.service.is_some_and(|row| {
                !is_seen[row]
                    && !self.exceptions.contains_key(index)
                    && !std::mem::replace(&mut is_seen[row], true)
            })
        });
        let (mut references, mut has_minimums) = (References::of(self, Provenance::New), false);
        for index in rows.map(|it| it.0).chain(self.exceptions.keys().copied()) {
            let fields = &self.service(index).fields;
            if fields.plan.as_ref().is_some_and(|it| it.0 == name) {
                references.check_subscriber(index, || Place::NOWHERE, problems);
                has_minimums |= fields.minimums().by_side() != [None; 2];
                self.warn_of_lowered_minimum(index, problems);
            }
        }
        if has_minimums && patch.0.keys().any(|key| key.starts_with("min_") || key == "pool") {
            shares::warn_of_overcommitment(self, |_| true, |_| Place::NOWHERE, problems);
        }
        self.review_schedules(&Target::Plan(name.into()), patch, problems);
        Ok(())
    }

    /// Works out the services of these plans again. Their subscribers are not touched.
    pub(super) fn replace_plans(
        &mut self,
        changed: BTreeMap<String, Fields>,
    ) -> Result<(), String> {
        let has_one = |it: &Service| {
            it.fields.plan.as_ref().is_some_and(|plan| changed.contains_key(&plan.0))
        };
        Arc::make_mut(&mut self.plans).extend(changed.clone());
        let services = self.services.iter().map(|old| match has_one(old) {
            true => Service::of_row(
                self,
                (old.table, &self.roster.tables[old.table]),
                old.written.clone(),
            )
            .map(Arc::new),
            false => Ok(old.clone()),
        });
        self.services = Arc::new(services.collect::<Result<_, _>>().map_err(|it| it.1)?);
        for (index, old) in self.exceptions.clone().into_iter().filter(|it| has_one(&it.1.service))
        {
            let subscriber = &self.roster.subscribers[index];
            let service = self
                .service_with(subscriber, &old.own)
                .map_err(|(_, why)| format!("subscriber `{}`: {why}", subscriber.name))?;
            self.exceptions.insert(index, Arc::new(Exception { own: old.own.clone(), service }));
        }
        Ok(())
    }
}
