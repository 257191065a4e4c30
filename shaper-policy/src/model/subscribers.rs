//! Subscribers, each with its addresses and a bucket each way.

use std::{path::PathBuf, sync::Arc};

use shaper_common::abi::id::Id;

use super::{conditions::Interfaces, unlisted::Unlisted};
use crate::syntax::{
    fields::{Fields, Role},
    network::Network,
    problems::Fault,
    values::Net,
};

/// A `[[subscribers]]` section.
#[derive(Clone, Debug, Default)]
pub struct SubscriberFile {
    /// The CSV file. With none, the section has only the subscribers that are added.
    pub path: Option<PathBuf>,
    pub network: Option<Arc<Network>>,
    pub unlisted: Option<Unlisted>,
    pub defaults: Fields,
}

impl SubscriberFile {
    pub fn interfaces(&self) -> Interfaces {
        Interfaces(self.defaults.interface.clone())
    }

    /// The files that it names.
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.path.iter().chain(self.network.iter().map(|network| &network.path))
    }

    /// What messages call it.
    pub fn label(&self) -> String {
        self.path.as_ref().map_or("the policy".into(), |path| path.display().to_string())
    }
}

#[derive(Clone, Debug)]
pub struct Subscriber {
    pub name: String,
    pub id: Id,
    /// What people call it, where its name is a number from the billing system.
    pub circuit: Option<String>,
    /// The names and MACs of its devices. They only serve to find it.
    pub devices: Box<[Box<str>]>,
    pub addresses: Vec<Net>,
    pub table: usize,
    pub origin: Origin,
    /// Its index in the policy's services. An added subscriber has none, and keeps all its fields
    /// in an exception.
    pub service: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Row {
        line: usize,
    },
    /// By `shaper subscriber add`, or by a `[[subscriber]]` section with addresses.
    Added,
    /// The one entry for a section's unlisted addresses. All CPUs may count for it at once, so it
    /// has a rule's id and per-CPU slots.
    Unlisted,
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
