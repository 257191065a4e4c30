//! Reads the subscribers of `[[subscribers]]` sections, their files, and `[[subscriber]]` sections.

use std::{path::Path, sync::Arc};

use foldhash::{HashMap, HashSet};
use shaper_common::abi::id::Id;

use super::{rows::RowReader, subscriber_spec::SubscriberSpec};
use crate::{
    model::{
        limits::MAX_SUBSCRIBERS,
        owners,
        owners::Clash,
        policy::Policy,
        roster::Roster,
        service::Service,
        subscribers::{Origin, Subscriber, SubscriberFile, misplaced},
        unlisted::Unlisted,
    },
    syntax::{
        fields::{ALIASES, Fields, anchored, is_on},
        files::{Missing, Provenance},
        network::Network,
        problems::{Place, Problems, suggest},
        section::Section,
        values::FileName,
    },
};

pub struct SubscriberReader<'a> {
    folder: &'a Path,
    pub tables: Vec<(SubscriberFile, &'a Section)>,
    roster: Roster,
    services: Vec<Arc<Service>>,
    places: Places,
}

/// Where each subscriber was written. It holds the places of those that have no row.
#[derive(Default)]
pub struct Places(HashMap<usize, Place>);

impl Places {
    pub fn of(&self, roster: &Roster, index: usize) -> Place {
        self.0.get(&index).cloned().unwrap_or_else(|| roster.place_of(index))
    }
}

impl<'a> SubscriberReader<'a> {
    /// Reads `[[subscribers]]` sections and their networks, which the pools need. Rows come later.
    pub fn new(
        sections: &'a [Section],
        (folder, missing): (&'a Path, Missing),
        policy: &mut Policy,
        problems: &mut Problems,
    ) -> Self {
        let (tables, roster, services, places) = Default::default();
        let mut reader = Self { folder, tables, roster, services, places };
        for section in sections {
            let table = reader.table(section, missing, policy, problems);
            reader.tables.extend(table.map(|table| (table, section)));
        }
        reader
    }

    fn table(
        &self,
        section: &Section,
        missing: Missing,
        policy: &mut Policy,
        problems: &mut Problems,
    ) -> Option<SubscriberFile> {
        let own_keys = || ["file", "network"].into_iter().chain(Unlisted::KEYS);
        let fields = || Fields::NAMES.iter().copied();
        let mut defaults = Fields::default();
        let set = |key: &str, json: &_| match key {
            _ if own_keys().any(|own| own == key) => Ok(()),
            _ if fields().chain(ALIASES.map(|it| it.0)).any(|it| it == key) => {
                defaults.set(key, json)
            }
            _ => Err(format!("unknown key `{key}`; {}", suggest(key, own_keys().chain(fields())))),
        };
        let all_read = section.read(set, problems);
        if let Some(Err((field, why))) = defaults.plan.as_ref().map(|plan| policy.plan(&plan.0)) {
            problems.error(section.place_of(field), why);
            defaults.plan = None;
        }
        for (field, why) in misplaced(&defaults).filter(|(field, _)| *field != "interface") {
            problems.error(section.place_of(field), why);
        }
        let before = problems.error_count();
        let [rows, network] = ["file", "network"].map(|key| {
            let path = anchored(self.folder, &section.get::<FileName>(key, problems)?.0);
            let file = policy.files.fetch(&path, missing);
            Some((path, file.map_err(|why| problems.error(section.place_of(key), why)).ok()?))
        });
        let is_missing = problems.error_count() > before;
        let network = network.map(|(path, file)| {
            let mut known = self.tables.iter().filter_map(|(table, _)| table.network.clone());
            let known = known.find(|network| network.path == path);
            known.unwrap_or_else(|| Arc::new(Network::read(&path, &file, problems)))
        });
        // If the network could not be read, every row would get a misleading error about its
        // parent.
        let has_nodes = network.as_ref().is_some_and(|it| !it.nodes.is_empty());
        if is_missing || (problems.error_count() > before && !has_nodes) {
            return None;
        }
        if all_read && defaults.interface.is_none() && policy.interfaces.len() > 1 {
            let risk = "a packet that crosses two of the interfaces is charged twice: name one with `interface`";
            problems.warn(section.place.clone(), risk);
        }
        if rows.is_none() && self.tables.iter().any(|(table, _)| table.path.is_none()) {
            problems
                .error(section.place.clone(), "this section needs `file`: only one can do without");
        } else if rows.is_none() && all_read {
            let effect =
                "this section has no `file`, so it has only the subscribers that are added";
            problems.note(section.place.clone(), effect);
        }
        let unlisted = Unlisted::read(section, problems);
        Some(SubscriberFile { path: rows.map(|(path, _)| path), network, unlisted, defaults })
    }

    /// Gives the policy, which has its pools, its roster and exceptions. `sections` are `[[subscriber]]`.
    pub fn read(
        mut self,
        sections: &[Section],
        provenance: Provenance,
        policy: &mut Policy,
        problems: &mut Problems,
    ) -> Places {
        let singles = sections.iter().map_while(|section| {
            (!problems.are_too_many()).then(|| SubscriberSection::read(section, problems))
        });
        let (displacing, overriding): (Vec<_>, Vec<_>) =
            singles.flatten().partition(SubscriberSection::displaces_a_row);
        let mut displaced = HashSet::default();
        for it in &displacing {
            if !displaced.insert(it.name.as_str()) {
                problems.error(it.section.place_of("name"), it.twice());
            }
        }
        for (index, (table, section)) in std::mem::take(&mut self.tables).into_iter().enumerate() {
            self.roster.tables.push(table.clone());
            if let Some(path) = &table.path {
                RowReader::new(policy, (index, &table), path, &mut self.roster, &mut self.services)
                    .read(|name| displaced.contains(name), provenance, problems);
            }
            self.add_unlisted(index, section, problems);
        }
        for it in &displacing {
            self.displace(it, policy, problems);
        }
        let (mut roster, places) = (self.roster, self.places);
        if roster.count() > MAX_SUBSCRIBERS {
            let message = format!("there are more subscribers than the limit of {MAX_SUBSCRIBERS}");
            problems.error(places.of(&roster, MAX_SUBSCRIBERS), message);
            policy.exceptions.clear();
            return places;
        }
        policy.services = Arc::new(self.services);
        roster.owners = find_owners(&roster, &places, problems);
        policy.roster = Arc::new(roster);
        for it in overriding {
            it.make_exception(policy, problems);
        }
        places
    }

    fn add_unlisted(&mut self, table: usize, section: &Section, problems: &mut Problems) {
        let SubscriberFile { unlisted, defaults, .. } = &self.roster.tables[table];
        let Some(unlisted) = unlisted else { return };
        let name = match self.roster.tables.iter().filter(|it| it.unlisted.is_some()).count() {
            1 => "unlisted".into(),
            number => format!("unlisted-{number}"),
        };
        let place = section.place_of("unlisted");
        if defaults.quota.is_some() {
            problems.warn(place.clone(), "`quota` has no effect on unlisted addresses");
        }
        let service = match self.roster.index_of(&name).map(|it| self.roster.place_of(it)) {
            Some(row) => Err(format!("they go by the name `{name}`, which is taken, at {row}")),
            None => Service::of_unlisted(table, unlisted.fields(defaults)).map_err(|it| it.1),
        };
        match service {
            Ok(service) => self.services.push(service.into()),
            Err(why) => {
                self.roster.tables[table].unlisted = None;
                return problems.error(place, format!("unlisted addresses: {why}"));
            }
        }
        let index = self.roster.push(Subscriber {
            id: Id::of_rule(&name),
            name,
            circuit: None,
            devices: Box::default(),
            addresses: unlisted.addresses.0.clone(),
            table,
            origin: Origin::Unlisted,
            service: Some(self.services.len() - 1),
        });
        self.places.0.insert(index, place);
    }

    fn displace(
        &mut self,
        single: &SubscriberSection,
        policy: &mut Policy,
        problems: &mut Problems,
    ) {
        let SubscriberSection { name, section, spec, is_removed } = single;
        if let Some(index) = self.roster.index_of(name) {
            if self.roster.subscribers[index].origin == Origin::Unlisted {
                let advice = format!(
                    "`{name}` stands for unlisted addresses: change them in [[subscribers]]"
                );
                problems.error(section.place_of("name"), advice);
            }
        } else if !is_removed {
            match spec.resolve(name, None, &mut self.roster.tables, policy) {
                Ok((subscriber, exception)) => {
                    let index = self.roster.push(subscriber);
                    policy.exceptions.insert(index, Arc::new(exception));
                    self.places.0.insert(index, section.place.clone());
                }
                Err((key, why)) => {
                    problems.error(section.place_of(key), format!("subscriber `{name}`: {why}"));
                }
            }
        } else if !self.roster.displaced.contains(name) {
            let warning =
                format!("no subscriber file has a row named `{name}`: remove this section");
            problems.warn(section.place_of("name"), warning);
        }
    }
}

fn find_owners(roster: &Roster, places: &Places, problems: &mut Problems) -> owners::Owners {
    for (index, subscriber) in roster.subscribers.iter().enumerate() {
        if subscriber.addresses.is_empty() {
            let name = &subscriber.name;
            problems.warn_with(|| {
                let risk = format!("subscriber `{name}` has no address, so nothing limits it");
                (places.of(roster, index), risk)
            });
        }
    }
    owners::of_all(&roster.subscribers, |Clash { net, first, second }| {
        problems.error_with(|| {
            let [other, name] = [first, second].map(|index| &roster.subscribers[index].name);
            let clash = format!("subscriber `{name}`: `{other}` has {net} too");
            let advice =
                format!("{clash}, at {}: give it to one of them", places.of(roster, first));
            (places.of(roster, second), advice)
        });
    })
}

/// A `[[subscriber]]` section. It removes a row, is a subscriber of its own, or overrides some fields.
struct SubscriberSection<'a> {
    name: String,
    section: &'a Section,
    spec: Box<SubscriberSpec>,
    is_removed: bool,
}

impl<'a> SubscriberSection<'a> {
    fn read(section: &'a Section, problems: &mut Problems) -> Option<Self> {
        let (name, mut spec) = (section.name(problems), Box::<SubscriberSpec>::default());
        let is_removed = is_on(section.get("removed", problems));
        let set = |key: &str, json: &_| match key {
            "removed" => Ok(()),
            _ if is_removed => Err(format!("`{key}` does not go with `removed`")),
            _ => spec.set(key, json),
        };
        let all_read = section.read_named(set, problems);
        Some(Self { name: name.filter(|_| all_read)?, section, spec, is_removed })
    }

    fn displaces_a_row(&self) -> bool {
        self.is_removed || !self.spec.has_only_fields()
    }

    fn twice(&self) -> String {
        format!("subscriber `{}` has two sections: merge them", self.name)
    }

    fn make_exception(self, policy: &mut Policy, problems: &mut Problems) {
        let (name, section) = (&self.name, self.section);
        let Some(index) = policy.roster.index_of(name) else {
            let advice = "add one, give this section `addresses`, or remove it";
            let message = format!("no subscriber file has a row named `{name}`: {advice}");
            return problems.error(section.place_of("name"), message);
        };
        if policy.exceptions.contains_key(&index) {
            problems.error(section.place_of("name"), self.twice());
        } else if let Err((field, why)) = policy.make_exception(index, self.spec.fields) {
            problems.error(section.place_of(field), format!("subscriber `{name}`: {why}"));
        }
    }
}
