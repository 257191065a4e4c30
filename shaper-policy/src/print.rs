//! Writes a policy in the form in which it is read.

use std::path::Path;

use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::{Value as Json, json};

use super::{
    model::{
        policy::Policy,
        pool::Pool,
        subscribers::{Origin, Subscriber, SubscriberFile},
    },
    syntax::{
        fields::Fields,
        values::{List, Value},
    },
};

/// A table with keys of its own ahead of rule fields.
struct Section<'a>(Vec<(&'static str, Json)>, Option<&'a Fields>);

impl Serialize for Section<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = self.1.map(Fields::entries).unwrap_or_default();
        serializer.collect_map(self.0.iter().chain(&fields).map(|(key, value)| (key, value)))
    }
}

fn named(name: &str) -> Vec<(&'static str, Json)> {
    vec![("name", name.into())]
}

fn path(key: &'static str, path: &Path) -> (&'static str, Json) {
    (key, path.to_str().unwrap_or_default().into())
}

impl Serialize for Policy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut root = serializer.serialize_map(None)?;
        root.serialize_entry("daemon", &self.settings)?;
        self.fleet.iter().try_for_each(|fleet| root.serialize_entry("fleet", fleet))?;
        root.serialize_entry("interface", &self.interfaces)?;
        let pools = Vec::from_iter(self.pools.iter().filter_map(|pool| self.pool_section(pool)));
        if !pools.is_empty() {
            root.serialize_entry("pool", &pools)?;
        }

        if !self.while_suspended.is_empty() {
            let allowed = List(self.while_suspended.to_vec()).write();
            root.serialize_entry("suspension", &json!({"allow": allowed}))?;
        }

        let plans = self.plans.iter().map(|(name, fields)| Section(named(name), Some(fields)));
        let schedules = self.schedules.iter().map(|it| Section(it.keys.entries(), None));
        let rules = self.rules.iter().map(|rule| Section(named(&rule.name), Some(&rule.fields)));
        for (key, sections) in [
            ("plan", Vec::from_iter(plans)),
            ("schedule", Vec::from_iter(schedules)),
            ("rule", Vec::from_iter(rules)),
            ("subscribers", Vec::from_iter(self.roster.tables.iter().map(table_section))),
            ("subscriber", Vec::from_iter(self.subscriber_sections())),
        ] {
            if !sections.is_empty() {
                root.serialize_entry(key, &sections)?;
            }
        }
        root.end()
    }
}

impl Policy {
    /// The `[[pool]]` section of a pool. A network's node gets one only for the keys that differ
    /// from the network.
    fn pool_section(&self, pool: &Pool) -> Option<Json> {
        let mut section = json!(pool);
        if let Some((node, keys)) = self.nodes.get(&pool.name).zip(section.as_object_mut()) {
            node.leave_out_of(keys);
            keys.keys().find(|key| *key != "name")?;
        }
        Some(section)
    }

    /// The keys of a `[[subscriber]]` section that say who it is.
    pub(crate) fn identity(&self, subscriber: &Subscriber) -> Vec<(&'static str, Json)> {
        let Subscriber { addresses, circuit, devices, table, .. } = subscriber;
        let mut keys = vec![("addresses", List(addresses.clone()).write())];
        keys.extend(circuit.as_deref().map(|it| ("circuit_name", it.into())));
        keys.extend((!devices.is_empty()).then(|| ("devices", json!(devices))));
        let file = self.roster.tables[*table].path.as_ref();
        keys.extend(file.filter(|_| self.roster.tables.len() > 1).map(|it| path("file", it)));
        keys
    }

    fn subscriber_sections(&self) -> impl Iterator<Item = Section<'_>> {
        let roster = &self.roster;
        let exceptions = self.exceptions.iter().map(|(index, exception)| {
            let subscriber = &roster.subscribers[*index];
            let mut keys = named(&subscriber.name);
            if subscriber.origin == Origin::Added {
                keys.extend(self.identity(subscriber));
            }
            Section(keys, Some(&exception.own))
        });
        let removed = roster.displaced.iter().filter(|name| roster.index_of(name).is_none());
        exceptions.chain(
            removed
                .map(|name| Section([named(name), vec![("removed", true.into())]].concat(), None)),
        )
    }
}

fn table_section(table: &SubscriberFile) -> Section<'_> {
    let mut keys = Vec::from_iter(table.path.iter().map(|it| path("file", it)));
    keys.extend(table.network.iter().map(|network| path("network", &network.path)));
    keys.extend(table.unlisted.iter().flat_map(|unlisted| unlisted.entries()));
    Section(keys, Some(&table.defaults))
}
