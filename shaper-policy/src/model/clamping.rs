//! Where a policy lowers the windows of TCP.

use super::policy::Policy;

impl Policy {
    /// Whether a rule, a container or a subscriber may clamp a connection on the interface.
    pub fn clamps_at(&self, interface: &str) -> bool {
        if let Some(rule) = self.only_rule_at(interface) {
            return self.clamps(&rule.config);
        }
        let mut rules = self.rules.iter().filter(|it| it.conditions.interfaces.include(interface));
        let mut files = self.roster.tables.iter();
        rules.any(|rule| self.clamps(&rule.config))
            || files.any(|it| it.interfaces().include(interface)) && self.clamps_a_subscriber()
    }

    /// Of any file, since to tell them apart would take a pass over all subscribers.
    fn clamps_a_subscriber(&self) -> bool {
        let exceptions = self.exceptions.values().map(|it| &it.service);
        self.roster.services.iter().chain(exceptions).any(|it| self.clamps(&it.config))
    }
}
