//! Where a policy follows connections: to lower the windows of TCP, to measure it, or for a defended pool.

use shaper_common::abi::{compiled_policy::CompiledAction, side::Side};

use super::{action::ActionConfig, policy::Policy};
use crate::syntax::quantity::Unit;

impl Policy {
    /// The pool that counts the packets of a rule or a subscriber: the one with no rate above it, or
    /// else the nearest that is defended.
    pub fn defender_of(&self, pool: usize) -> Option<usize> {
        let defended = || self.lineage(pool).filter(|it| self.pools[*it].is_defended());
        defended().find(|it| self.pools[*it].learns()).or_else(|| defended().next())
    }

    pub fn defends(&self, config: &ActionConfig) -> bool {
        let pool = self.pool_of(config).filter(|pool| *pool < self.pools.len());
        pool.and_then(|pool| self.defender_of(pool)).is_some()
    }

    /// Whether a rule or a subscriber, or a pool above it, has a rate in bits.
    pub(super) fn limits_bits(&self, config: &ActionConfig) -> bool {
        let mut own = Side::BOTH.into_iter().flat_map(|side| config.sizes(side));
        own.any(|(size, _)| size.rate.unit == Unit::Bits)
            || self
                .pool_of(config)
                .and_then(|it| self.pools.get(it))
                .is_some_and(|it| it.limits_bits)
    }

    /// Whether the round trips and resends of a rule or a subscriber are measured. By default a
    /// limit on packets alone is not: that is one against floods, and has to be quick.
    pub fn measures(&self, config: &ActionConfig) -> bool {
        let has_one_account = config.scope.parts.is_empty() || config.extras.pool.is_some();
        let is_subscriber = config.compiled[0].has(CompiledAction::SUBSCRIBER);
        let by_default = || is_subscriber || (has_one_account && self.limits_bits(config));
        config.measure.map_or_else(by_default, |it| it.0)
    }

    pub fn measures_any(&self) -> bool {
        self.action_configs().any(|config| self.measures(config))
    }

    fn follows(&self, config: &ActionConfig) -> bool {
        self.clamps(config) || self.measures(config) || self.defends(config)
    }

    pub fn follows_connections(&self) -> bool {
        self.action_configs().any(|config| self.follows(config))
    }

    pub fn follows_at(&self, interface: &str) -> bool {
        self.any_at(interface, |config| self.follows(config))
    }

    pub fn defends_at(&self, interface: &str) -> bool {
        self.any_at(interface, |config| self.defends(config))
    }

    pub fn clamps_at(&self, interface: &str) -> bool {
        self.any_at(interface, |config| self.clamps(config))
    }

    /// Whether it may hold of a rule, a container or a subscriber on the interface.
    fn any_at(&self, interface: &str, holds: impl Fn(&ActionConfig) -> bool) -> bool {
        if let Some(rule) = self.only_rule_at(interface) {
            return holds(&rule.config);
        }
        let mut rules = self.rules.iter().filter(|it| it.conditions.interfaces.include(interface));
        // Those of any file, since to tell them apart would take a pass over all subscribers.
        let mut services = self.all_services();
        let mut files = self.roster.tables.iter();
        rules.any(|rule| holds(&rule.config))
            || files.any(|it| it.interfaces().include(interface))
                && services.any(|it| holds(&it.config))
    }
}
