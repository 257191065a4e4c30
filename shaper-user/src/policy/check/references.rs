//! Checks what rules and subscribers say about other parts of the policy.

use crate::policy::{
    model::{
        conditions::Interfaces,
        policy::{Policy, PolicyEntry},
    },
    syntax::{
        problems::{Fault, suggest},
        values::{Hook, List},
    },
};

impl Policy {
    /// `interfaces` are those that the entry is on.
    pub(super) fn broken_reference(
        &self,
        entry: PolicyEntry,
        interfaces: &Interfaces,
    ) -> Option<Fault> {
        if let Some(share) =
            entry.config.extras.pool.as_ref().filter(|share| self.pool_index(&share.name).is_none())
        {
            let hint = suggest(&share.name, self.pools.iter().map(|pool| pool.name.as_str()));
            return Some(("pool", format!("no [[pool]] is named `{}`; {hint}", share.name)));
        }
        let on_xdp =
            self.interfaces.iter().filter(|it| matches!(it.hook, Hook::Xdp | Hook::XdpGeneric));
        let mut covered =
            on_xdp.filter(|it| interfaces.cover(&Interfaces(Some(List(vec![it.name.clone()])))));
        let interface =
            covered.next().filter(|_| entry.config.delays() && entry.direction.includes(false))?;
        Some((
            "action",
            format!(
                "XDP cannot delay: give interface `{}` the hook `auto` or `tc`",
                interface.name
            ),
        ))
    }

    /// The first one of a subscriber, by its place in the roster.
    pub(super) fn subscribers_broken_reference(&self, index: usize) -> Option<Fault> {
        let (entry, table) =
            (self.subscriber(index), &self.roster.tables[self.roster.subscribers[index].table]);
        let is_plain = entry.config.extras.pool.is_none() && !entry.config.delays();
        let (field, why) =
            if is_plain { None } else { self.broken_reference(entry, &table.interfaces()) }?;
        Some((field, format!("subscriber `{}`: {why}", entry.name)))
    }
}
