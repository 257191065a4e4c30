//! Subscribers: rows of CSV files, each with its addresses and a bucket each way.

use std::{path::PathBuf, sync::Arc};

use foldhash::HashMap;
use shaper_common::abi::{
    compiled_policy::{NONE, axis},
    id::Id,
};

use super::{action::ActionConfig, conditions::Interfaces, limits::MAX_SUBSCRIBERS, steps::Steps};
use crate::policy::syntax::{
    csv::{
        columns::is_about_shares,
        rows::{self, Row},
    },
    fields::{Fields, Role},
    files::File,
    problems::{Fault, Place, Problems},
    quantity::Rate,
    ranges::{FAMILIES, extent},
    values::Net,
};

/// The cells of a row that make up its service.
type Offer = ([Option<Rate>; 2], Vec<(&'static str, String)>);

/// A `[[subscribers]]` section.
#[derive(Debug, PartialEq)]
pub struct SubscriberFile {
    pub path: PathBuf,
    pub file: Arc<File>,
    pub defaults: Fields,
}

impl SubscriberFile {
    pub fn interfaces(&self) -> Interfaces {
        Interfaces(self.defaults.interface.clone())
    }
}

#[derive(Debug)]
pub struct Subscriber {
    pub name: String,
    pub id: Id,
    pub addresses: Vec<Net>,
    pub table: usize,
    pub line: usize,
    pub service: usize,
}

/// What a subscriber gets. Many share one.
#[derive(Debug)]
pub struct Service {
    pub fields: Fields,
    pub config: ActionConfig,
}

impl Service {
    pub fn new(fields: Fields) -> Result<Self, Fault> {
        Ok(Self { config: ActionConfig::of_subscriber(&fields)?, fields })
    }
}

/// The fields among `fields` that subscribers cannot have.
pub fn misplaced(fields: &Fields) -> impl Iterator<Item = Fault> {
    let names =
        [Role::Condition, Role::Scope, Role::Ban].into_iter().flat_map(|it| fields.names_in(it));
    names.map(|name| {
        (
            name,
            format!(
                "`{name}` is for rules: a subscriber has its addresses and one bucket each way"
            ),
        )
    })
}

#[derive(Debug, Default)]
pub struct Roster {
    pub tables: Vec<SubscriberFile>,
    pub subscribers: Vec<Subscriber>,
    pub services: Vec<Service>,
    /// For each file, whether any of its rows delays.
    pub rows_delay: Vec<bool>,
    /// From an address of each family to its owner.
    pub owners: [Steps; FAMILIES],
    by_id: HashMap<Id, usize>,
}

impl Roster {
    pub fn read(tables: Vec<SubscriberFile>, problems: &mut Problems) -> Self {
        let mut roster = Self::default();
        let files: Vec<_> =
            tables.iter().map(|table| (table.path.clone(), table.file.clone())).collect();
        roster.tables = tables;
        for (table, (path, file)) in files.iter().enumerate() {
            let mut services = HashMap::default();
            let before = (roster.subscribers.len(), problems.error_count());
            rows::read(path, file, problems, |row, problems| {
                let place = Place::new(path, Some(row.line));
                if let Err(why) = roster.admit(table, row, &mut services, problems) {
                    problems.error(place, why);
                }
                roster.subscribers.len() <= MAX_SUBSCRIBERS
            });
            let delays = services.values().any(|it| roster.services[*it].config.delays());
            roster.rows_delay.push(delays);
            if before == (roster.subscribers.len(), problems.error_count()) {
                problems
                    .warn(Place::new(path, None), "it has no subscribers: did its export fail?");
            }
        }
        if roster.subscribers.len() > MAX_SUBSCRIBERS {
            let place = roster.place_of(MAX_SUBSCRIBERS);
            problems.error(
                place,
                format!("there are more subscribers than the limit of {MAX_SUBSCRIBERS}"),
            );
            return Self::default();
        }
        for (index, subscriber) in roster.subscribers.iter().enumerate() {
            if subscriber.addresses.is_empty() {
                let name = &subscriber.name;
                problems.warn_with(|| {
                    let risk = format!("subscriber `{name}` has no address, so nothing limits it");
                    (roster.place_of(index), risk)
                });
            }
        }
        roster.owners = std::array::from_fn(|family| roster.index_addresses(family, problems));
        roster
    }

    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.index_of_id(Id::of_subscriber(name))
    }

    pub fn index_of_id(&self, id: Id) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// The subscribers with an address in `range`, some more than once.
    pub fn owners_within(&self, family: usize, range: (u128, u128)) -> impl Iterator<Item = usize> {
        let owners = self.owners[family].within(range).iter().filter(|owner| **owner != NONE);
        owners.map(|owner| *owner as usize % (1 << axis::OWNER_FILE_SHIFT))
    }

    pub fn place_of(&self, index: usize) -> Place {
        let subscriber = &self.subscribers[index];
        Place::new(&self.tables[subscriber.table].path, Some(subscriber.line))
    }

    /// Adds a subscriber, or more addresses to one that an earlier row of the file named.
    fn admit(
        &mut self,
        table: usize,
        row: Row,
        services: &mut HashMap<Offer, usize>,
        problems: &mut Problems,
    ) -> Result<(), String> {
        let Row { name, addresses, rates: [download, upload], extras, line, .. } = row;
        if let Some(index) = self.index_of(&name) {
            let (shares, others): (Vec<_>, Vec<_>) =
                extras.into_iter().partition(|(field, _)| is_about_shares(field));
            let known = &self.services[self.subscribers[index].service].fields;
            let agree = |new: Option<Rate>, old| new.is_none() || new == old;
            let fault = if self.subscribers[index].table != table {
                "is in another file too"
            } else if !agree(download, known.download) || !agree(upload, known.upload) {
                "has other rates"
            } else if !others.is_empty() && read(&others)?.or(known) != *known {
                "has another pool, priority or quota"
            } else {
                if !shares.is_empty() && read(&shares)?.or(known) != *known {
                    let first = self.place_of(index);
                    let doubt =
                        format!("subscriber `{name}` has other shares at {first}, and those count");
                    problems.warn(Place::new(&self.tables[table].path, Some(line)), doubt);
                }
                self.subscribers[index].addresses.extend(addresses);
                return Ok(());
            };
            return Err(format!(
                "subscriber `{name}` {fault}, at {}: keep one",
                self.place_of(index)
            ));
        }
        let service = match services.get(&([download, upload], extras.clone())) {
            Some(service) => *service,
            None => {
                let fields =
                    Fields { download, upload, ..read(&extras)? }.or(&self.tables[table].defaults);
                self.services.push(
                    Service::new(fields)
                        .map_err(|(_, why)| format!("subscriber `{name}`: {why}"))?,
                );
                *services.entry(([download, upload], extras)).or_insert(self.services.len() - 1)
            }
        };
        let id = Id::of_subscriber(&name);
        self.by_id.insert(id, self.subscribers.len());
        self.subscribers.push(Subscriber { name, id, addresses, table, line, service });
        Ok(())
    }

    fn index_addresses(&self, family: usize, problems: &mut Problems) -> Steps {
        let mut claims = Vec::new();
        for (index, subscriber) in self.subscribers.iter().enumerate() {
            let extents = subscriber.addresses.iter().map(|net| (extent(net.0), net));
            let own = extents.filter(|((of, _), _)| *of == family);
            claims.extend(
                own.map(|((_, (first, last)), net)| (first, std::cmp::Reverse(last), index, net)),
            );
        }
        // Prefixes nest or are apart, so each overlap is with the widest one still open.
        claims.sort_unstable_by_key(|&(first, last, index, _)| (first, last, index));
        let mut steps = Steps::default();
        let mut open: Option<(u128, usize, &Net)> = None;
        for (first, std::cmp::Reverse(last), index, net) in claims {
            match open {
                Some((end, owner, _)) if first <= end && owner == index => {}
                Some((end, owner, wider)) if first <= end => problems.error_with(|| {
                    let [name, other] = [index, owner].map(|index| &self.subscribers[index].name);
                    let overlap =
                        format!("subscriber `{name}`: {net} overlaps {wider} of `{other}`");
                    let message = format!(
                        "{overlap}, at {}: give the address to one of them",
                        self.place_of(owner)
                    );
                    (self.place_of(index), message)
                }),
                _ => {
                    let file = self.subscribers[index].table as u32;
                    steps.set_from(first, file << axis::OWNER_FILE_SHIFT | index as u32);
                    last.checked_add(1).inspect(|after| steps.set_from(*after, NONE));
                    open = Some((last, index, net));
                }
            }
        }
        steps
    }
}

fn read(cells: &[(&'static str, String)]) -> Result<Fields, String> {
    let mut fields = Fields::default();
    cells.iter().try_for_each(|(field, cell)| fields.set(field, &cell.as_str().into()))?;
    Ok(fields)
}
