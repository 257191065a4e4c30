//! All that a part of a name, an address or a MAC may stand for.

use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use shaper_policy::{
    Policy,
    model::subject::{Kind, Subject},
    syntax::values::Net,
};

use super::subscribers::Listed;

#[derive(Default, Serialize, Deserialize)]
pub struct Matches {
    /// What `text` names as a whole comes first.
    pub matches: Vec<Match>,
    pub more: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Match {
    pub name: String,
    pub kind: Kind,
    pub container: bool,
    pub subscriber: Option<Listed>,
}

impl Matches {
    pub fn find(policy: &Policy, text: &str, top: usize) -> Self {
        let (text, roster) = (text.trim(), &policy.roster);
        if text.is_empty() {
            return Self::default();
        }
        let whole = match Net::parse(text) {
            Some(_) => Subject::find(policy, text).ok(),
            None => Subject::named(policy, text),
        };
        let part = text.to_lowercase();
        let fits = |name: &str| name.to_lowercase().contains(&part);
        let rules = policy.rules.iter().filter(|it| fits(&it.name)).map(|it| it.entry());
        let pools = (0..policy.pools.len()).filter(|it| fits(&policy.pools[*it].name));
        let subscribers = roster.search(text).into_iter().chain(roster.with_address_part(text));
        let entries = subscribers.map(|it| policy.subscriber(it)).chain(rules);
        let partial = pools.map(Subject::Pool).chain(entries.map(|it| Subject::Entry(it, None)));

        let mut seen = HashSet::default();
        let mut all = whole.into_iter().chain(partial).filter(|it| seen.insert(it.id(policy)));
        let matches = all.by_ref().take(top).map(|it| Match::of(policy, it)).collect();
        Self { matches, more: all.count() }
    }
}

impl Match {
    fn of(policy: &Policy, subject: Subject) -> Self {
        let (id, name) = match subject {
            Subject::Entry(entry, _) => (entry.id, entry.name),
            Subject::Pool(index) => (policy.pools[index].id(), &*policy.pools[index].name),
        };
        Self {
            name: name.into(),
            kind: Kind::of(id),
            container: id.is_rule() && policy.is_container(name),
            subscriber: policy.roster.index_of_id(id).and_then(|it| Listed::read(policy, it)),
        }
    }
}

#[cfg(test)]
mod tests {
    use shaper_policy::fixtures::policy;

    use super::*;

    #[test]
    fn a_part_of_anything_finds_it_and_the_whole_comes_first() {
        let policy = policy(
            "[[pool]]\nname = 'Annex'\nrate = '1gbit'
            [[rule]]\nname = 'office'\naddr = '192.0.2.0/24'\naction = 'pass'
            [[subscriber]]\nname = 'anna'\naddresses = '100.64.0.12'\nrate = '5mbit'
            [[subscriber]]\nname = 'ann'\naddresses = '100.64.0.1, 2001:db8:7::/48'\nrate = '5mbit'",
        );
        for (text, expected) in [
            ("ann", "ann Annex anna"),
            (" ANNA ", "anna"),
            ("100.64.0.1", "ann anna"),
            ("64.0.12", "anna"),
            ("DB8:7", "ann"),
            ("192.0.2.9", "office"),
            ("fic", "office"),
            ("nobody", ""),
            (" ", ""),
        ] {
            let found = Matches::find(&policy, text, 9).matches.into_iter().map(|it| it.name);
            assert_eq!(Vec::from_iter(found).join(" "), expected, "{text}");
        }
        assert_eq!(Matches::find(&policy, "ann", 1).more, 2);
    }
}
