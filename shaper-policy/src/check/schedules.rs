//! Reads schedules, and gives a policy the rates of those that hold.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;

use super::{edit::patched_by_side, pools, spelling::spell_for_pool};
use crate::{
    model::{
        policy::Policy,
        pool::Pool,
        schedule::{RATES, Schedule, ScheduleKeys, Target},
    },
    syntax::{
        fields::Patch,
        problems::{Fault, Place, Problems, fault},
        quantity::Unit,
        section::Section,
        values::Name,
    },
};

/// The policy has all else by now.
pub fn read(sections: &[Section], policy: &mut Policy, problems: &mut Problems) {
    let mut schedules = Vec::new();
    for section in sections {
        let mut keys = ScheduleKeys::default();
        if section.read(|key, json| keys.set(key, json), problems) {
            match schedule(keys, policy) {
                Ok(schedule) => schedules.push(schedule),
                Err((key, why)) => problems.error(section.place_of(key), why),
            }
        }
    }
    policy.schedules = Arc::new(schedules);
    let Some(first) = sections.first().filter(|_| problems.error_count() == 0) else { return };
    if policy.settings.timezone.is_none() {
        let advice = r#"schedules go by UTC: for local time, add timezone = "Europe/Amsterdam" or the like to [daemon]"#;
        problems.warn(first.place.clone(), advice);
    }
    policy.try_schedules(|_| true, |index| sections[index].place.clone(), problems);
}

fn schedule(keys: ScheduleKeys, policy: &Policy) -> Result<Schedule, Fault> {
    let target = match (keys.plan.clone(), keys.pool.clone()) {
        (Some(Name(plan)), None) => policy.plan(&plan).map(|_| Target::Plan(plan.clone()))?,
        (None, Some(Name(pool))) => policy.require_pool(&pool).map(|_| Target::Pool(pool))?,
        _ => fault!("pool", "a schedule needs either `plan` or `pool`"),
    };
    if keys.days.is_none() && keys.hours.is_none() {
        fault!("hours", "a schedule needs `hours` or `days`");
    }
    if keys.plan.is_some() && keys.egress_rate.is_some() {
        fault!("egress_rate", "a plan has `download` and `upload`, and no `egress_rate`");
    }
    let schedule = Schedule { target, keys };
    if schedule.rates().0.is_empty() {
        fault!("download", "a schedule needs a rate, such as `download`");
    }
    Ok(schedule)
}

impl Policy {
    /// With the rates of these schedules, of which no two have the same target.
    pub fn on_schedule(&self, indices: &[usize]) -> Result<Self, String> {
        let (mut policy, mut plans, mut changed_pools) =
            (self.clone(), BTreeMap::new(), Vec::new());
        for schedule in indices.iter().map(|index| &self.schedules[*index]) {
            let mut rates = schedule.rates();
            match &schedule.target {
                Target::Plan(name) => {
                    plans.insert(name.clone(), patched_by_side(&self.plans[name], &rates)?);
                }
                Target::Pool(name) => {
                    let index = self.pool_indices[name];
                    let mut fields = self.pools[index].fields.clone();
                    spell_for_pool(&self.pools[index], &mut rates);
                    rates.0.iter().try_for_each(|(key, json)| fields.set(key, json))?;
                    fields.fit_minimums();
                    changed_pools.push((index, fields));
                }
            }
        }
        policy.replace_plans(plans)?;
        if !changed_pools.is_empty() {
            policy.pools =
                pools::with_fields(self, changed_pools).map_err(|it| it.0[0].message.clone())?;
        }
        // Counters and buckets would change their meaning with the hour.
        let differs = |(old, new): &(&_, &_)| shape_of(old) != shape_of(new);
        match self.pools.iter().zip(&policy.pools).find(differs) {
            Some((pool, _)) => Err(format!(
                "pool `{}` would get other directions or another unit: use the keys and the unit that it has",
                pool.name
            )),
            None => Ok(policy),
        }
    }

    /// After a change to a plan or a pool, whose schedules must still work, and may hide that change.
    pub(super) fn review_schedules(&self, target: &Target, patch: &Patch, problems: &mut Problems) {
        self.try_schedules(|it| it.target == *target, |_| Place::NOWHERE, problems);
        let sets_a_rate = patch.0.keys().any(|key| RATES.contains(&key.as_str()));
        if sets_a_rate && self.schedules.iter().any(|it| it.target == *target) {
            problems.note(
                Place::NOWHERE,
                format!("{target} has a schedule, whose rates come first during its hours"),
            );
        }
    }

    /// Reports the first that cannot be put in force. It tries one for each target at a time.
    fn try_schedules(
        &self,
        is_wanted: impl Fn(&Schedule) -> bool,
        place_of: impl Fn(usize) -> Place,
        problems: &mut Problems,
    ) {
        let (mut counts, mut rounds) =
            (HashMap::<_, usize>::default(), BTreeMap::<_, Vec<_>>::new());
        for (index, schedule) in self.schedules.iter().enumerate().filter(|it| is_wanted(it.1)) {
            let round = counts.entry(&schedule.target).and_modify(|it| *it += 1).or_default();
            rounds.entry(*round).or_default().push(index);
        }
        let failure =
            rounds.values().find_map(|round| Some((round, self.on_schedule(round).err()?)));
        if let Some((round, why)) = failure {
            let lengths = Vec::from_iter(1..round.len());
            let index =
                round[lengths.partition_point(|len| self.on_schedule(&round[..*len]).is_ok())];
            let (target, why) =
                (&self.schedules[index].target, self.on_schedule(&[index]).err().unwrap_or(why));
            problems.error(place_of(index), format!("the schedule of {target}: {why}"));
        }
    }
}

fn shape_of(pool: &Pool) -> (bool, bool, Unit) {
    (pool.has_subscriber_sides(), pool.has_rate, pool.unit())
}
