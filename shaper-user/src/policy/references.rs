//! Checks what rules and subscribers say about other parts of the policy.

use super::{
    Party, Policy,
    conditions::Interfaces,
    problems::suggest,
    treatment::Fault,
    values::{Hook, List},
};

impl Policy {
    /// `interfaces` are those that the party is on.
    pub(super) fn broken_reference(&self, party: Party, interfaces: &Interfaces) -> Option<Fault> {
        if let Some(share) = party
            .treatment
            .extras
            .pool
            .as_ref()
            .filter(|share| self.pool_index(&share.name).is_none())
        {
            let hint = suggest(&share.name, self.pools.iter().map(|pool| pool.name.as_str()));
            return Some(("pool", format!("no [[pool]] is named `{}`; {hint}", share.name)));
        }
        let on_xdp =
            self.interfaces.iter().filter(|it| matches!(it.hook, Hook::Xdp | Hook::XdpGeneric));
        let mut covered =
            on_xdp.filter(|it| interfaces.cover(&Interfaces(Some(List(vec![it.name.clone()])))));
        let interface = covered
            .next()
            .filter(|_| party.treatment.delays() && party.direction.includes(false))?;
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
        let (party, table) =
            (self.subscriber(index), &self.roster.tables[self.roster.subscribers[index].table]);
        let is_plain = party.treatment.extras.pool.is_none() && !party.treatment.delays();
        let (field, why) =
            if is_plain { None } else { self.broken_reference(party, &table.interfaces()) }?;
        Some((field, format!("subscriber `{}`: {why}", party.name)))
    }
}
