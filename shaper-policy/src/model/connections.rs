//! Where a policy follows connections: to lower the windows of TCP, or for a defended pool.

use super::{action::ActionConfig, policy::Policy};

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

    fn follows(&self, config: &ActionConfig) -> bool {
        self.clamps(config) || self.defends(config)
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
        let exceptions = self.exceptions.values().map(|it| &it.service);
        let mut services = self.roster.services.iter().chain(exceptions);
        let mut files = self.roster.tables.iter();
        rules.any(|rule| holds(&rule.config))
            || files.any(|it| it.interfaces().include(interface))
                && services.any(|it| holds(&it.config))
    }
}
