//! Gives each container a rule and an interface, so that it is limited, counted and pooled like
//! anything else.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use shaper_common::abi::{id::Id, side::Side};

use crate::{
    model::{
        action::ActionConfig,
        conditions::Conditions,
        container::{Bandwidth, Container, ContainerRule, Containers},
        interface::Interface,
        policy::Policy,
        pool::Pool,
        rule::Rule,
    },
    syntax::{
        fields::Fields,
        problems::{Fault, Problems, first_few},
        quantity::Capacity,
        values::{Action, Directions, Glob, List, Name, Per, Switch, check_name},
    },
};

/// The CNI `bandwidth` plugin queues this long at its rate, on top of the burst.
const QUEUE_SECONDS: f64 = 0.025;
/// TCP's shortest retransmission timeout. A policer whose bucket drains sooner is idle for the rest
/// of it.
const TCP_TIMEOUT_SECONDS: f64 = 0.2;
const MOST_NAMED: usize = 5;

impl Policy {
    /// Refuses a new container that would not get all that it asks for.
    pub fn check_container(&self, container: &Container) -> Result<(), Problems> {
        let Container { name, device, limits, .. } = container;
        let check = || {
            check_name(name)?;
            if !device.parse::<Glob>()?.is_literal() {
                return Err(format!("the name of its device, `{device}`, has a wildcard"));
            }
            let pool = limits.pool.as_ref().map(|pool| self.pool_for_containers(pool));
            let rule = rule_for(container, name, pool.transpose()?).map_err(|(_, why)| why)?;
            rule.map(drop).ok_or_else(|| "it has no rate and no pool".into())
        };
        check().map_err(|why: String| Problems::of(format!("container `{name}`: {why}")))
    }

    /// This cannot fail, since containers outlast any change of the policy. What one of them no
    /// longer gets is among its warnings.
    pub fn with_containers(&self, containers: &Containers) -> Self {
        let (mut policy, mut container_rules) = (self.clone(), HashMap::default());
        let mut names = HashSet::from_iter(self.rules.iter().map(|rule| rule.name.clone()));
        // Each container's rule, with the number of the policy's own rules that come before it.
        let mut placed = Vec::new();
        for container @ Container { device, .. } in containers.values() {
            let name =
                container.free_name(|it| names.contains(it) || self.roster.index_of(it).is_some());
            let mut entry = self.container_rule(container, &name);
            match &entry.rule {
                Some(rule) if entry.is_apart => {
                    policy.interfaces.push(Interface::named(Glob(device.clone())));
                    placed.push((0, rule.clone()));
                }
                Some(rule) => {
                    placed.push((self.place(rule, device, &mut entry.warnings), rule.clone()));
                }
                None => {}
            }
            names.insert(name);
            container_rules.insert(device.clone(), entry);
        }
        let mut rules =
            Vec::from_iter(placed.into_iter().chain(policy.rules.into_iter().enumerate()));
        rules.sort_by_key(|(place, _)| *place);
        Self {
            rules: rules.into_iter().map(|it| it.1).collect(),
            container_rules: container_rules.into(),
            ..policy
        }
    }

    fn container_rule(&self, container: &Container, name: &str) -> ContainerRule {
        let mut warnings = Vec::new();
        let pool = container.limits.pool.as_ref().and_then(|pool| {
            let found = self.pool_for_containers(pool);
            found.map_err(|why| warnings.push(format!("it is in no pool for now: {why}"))).ok()
        });
        let rule = rule_for(container, name, pool).unwrap_or_else(|(_, why)| {
            warnings.push(format!("it is in no pool for now: {why}"));
            rule_for(container, name, None).ok().flatten()
        });
        if rule.as_ref().is_some_and(|it| !self.clamps(&it.config) && starves_tcp(it)) {
            let cause = "it is policed with no window clamping and a burst of under 200 ms";
            warnings.push(format!("{cause}, so TCP may get far less than its rate"));
        }
        let is_apart = self.interface(&container.device).is_none();
        ContainerRule { rule: rule.map(Arc::new), is_apart, warnings }
    }

    fn pool_for_containers(&self, name: &str) -> Result<&Pool, String> {
        let index = self.require_pool(name).map_err(|it| it.1)?;
        match self.lineage(index).map(|it| &self.pools[it]).find(|it| it.has_subscriber_sides()) {
            Some(Pool { name, .. }) => Err(format!(
                "pool `{name}` would count what containers send as its download: give it `rate` \
                 for what they send, and `egress_rate` for what they receive"
            )),
            None => Ok(&self.pools[index]),
        }
    }

    /// Where the policy has rules of its own for the device, the container's goes as early as it
    /// can without letting through what one of them drops.
    fn place(&self, rule: &Rule, device: &str, warnings: &mut Vec<String>) -> usize {
        let overlaps = |other: &&Arc<Rule>| other.conditions.overlap(&rule.conditions);

        let last_drop = self.rules.iter().rposition(|it| it.config.drops() && overlaps(&it));
        let (earlier, later) = self.rules.split_at(last_drop.map_or(0, |index| index + 1));
        let named = |rule: &Arc<Rule>| format!("`{}`", rule.name);
        let conflicts = earlier.iter().filter(|it| !it.config.drops()).filter(overlaps);
        if let Some(names) = first_few(conflicts, MOST_NAMED, named) {
            warnings.push(format!("its limits miss what these rules take first: {names}"));
        }
        if let Some(names) = first_few(later.iter().filter(overlaps), MOST_NAMED, named) {
            warnings.push(format!("on {device} its limits take the place of these rules: {names}"));
        }
        if self.roster.tables.iter().any(|table| table.interfaces().include(device)) {
            warnings.push(format!("on {device} its limits take the place of the subscribers'"));
        }
        earlier.len()
    }
}

/// `None` if it has no limit.
fn rule_for(container: &Container, name: &str, pool: Option<&Pool>) -> Result<Option<Rule>, Fault> {
    let delays = container.policed_because.is_none();
    // A direction with no rate of its own still counts in the pool, and may use the pool's whole
    // rate.
    let way = |own: Option<Bandwidth>, side: Side| {
        own.or(pool.map(|pool| Bandwidth { rate: pool.rates[side], burst_bytes: None }))
    };
    let (direction, first, second) =
        match [way(container.limits.egress, Side::In), way(container.limits.ingress, Side::Out)] {
            [Some(sent), Some(received)] => (Directions::Both, sent, received),
            [Some(sent), None] => (Directions::Ingress, sent, sent),
            [None, Some(received)] => (Directions::Egress, received, received),
            [None, None] => return Ok(None),
        };
    let [mut fields, of_second] = [first, second].map(|bandwidth| Fields {
        interface: Some(List(vec![Glob(container.device.clone())])),
        direction: Some(direction),
        per: Some(List(vec![Per::All])),
        action: Some(if delays { Action::Delay } else { Action::Police }),
        rate: Some(bandwidth.rate),
        capacity: capacity(bandwidth, delays),
        pool: pool.map(|pool| Name(pool.name.clone())),
        fair: Some(Switch(true)),
        clamp_window: container.limits.clamp_window.filter(|_| !delays).map(Switch),
        measure: container.limits.measure.map(Switch),
        ..Fields::default()
    });
    let config =
        with_egress_of(ActionConfig::of_rule(&fields)?, &ActionConfig::of_rule(&of_second)?);
    fields.egress_rate = of_second.rate.filter(|_| direction == Directions::Both);
    let conditions = Arc::new(Conditions::new(&fields, None, None));
    Ok(Some(Rule { name: name.into(), id: Id::of_rule(name), fields, conditions, config }))
}

fn starves_tcp(Rule { config, .. }: &Rule) -> bool {
    let mut sizes = config.buckets.iter().flatten();
    !config.delays()
        && sizes.any(|size| (size.capacity as f64) < size.rate.per_second() * TCP_TIMEOUT_SECONDS)
}

fn capacity(Bandwidth { rate, burst_bytes }: Bandwidth, delays: bool) -> Option<Capacity> {
    let queue = if delays { (rate.per_second() * QUEUE_SECONDS) as u64 } else { 0 };
    burst_bytes.map(|burst| Capacity::Bytes(burst.saturating_add(queue).max(1)))
}

/// Takes the egress side from another config. A rule's fields have one capacity for both sides, but
/// a container has a burst for each.
fn with_egress_of(mut config: ActionConfig, egress: &ActionConfig) -> ActionConfig {
    config.compiled[Side::Out] = egress.compiled[Side::Out];
    config.buckets =
        config.buckets.zip(egress.buckets).map(|(ours, its)| [ours[Side::In], its[Side::Out]]);
    if let (Some(ours), Some(its)) = (&mut config.extras.pool, &egress.extras.pool) {
        ours.longest_waits[Side::Out] = its.longest_waits[Side::Out];
    }
    config
}
