//! Writes a policy in the form in which it is read.

use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::Value as Json;

use super::{model::policy::Policy, syntax::fields::Fields};

/// A table with one key of its own ahead of rule fields.
struct Section<'a>(&'static str, &'a str, &'a Fields);

impl Serialize for Section<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(key, value, fields) = self;
        serializer.collect_map([(*key, Json::from(*value))].into_iter().chain(fields.entries()))
    }
}

impl Serialize for Policy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut root = serializer.serialize_map(None)?;
        root.serialize_entry("daemon", &self.settings)?;
        self.fleet.iter().try_for_each(|fleet| root.serialize_entry("fleet", fleet))?;
        root.serialize_entry("interface", &self.interfaces)?;
        if !self.pools.is_empty() {
            root.serialize_entry("pool", &self.pools)?;
        }

        let rules = self.rules.iter().map(|rule| Section("name", &rule.name, &rule.fields));
        let tables = self.roster.tables.iter();
        let tables =
            tables.map(|it| Section("file", it.path.to_str().unwrap_or_default(), &it.defaults));
        let exceptions = self.exceptions.iter();
        let exceptions =
            exceptions.map(|(index, it)| Section("name", self.subscriber(*index).name, &it.own));
        for (key, sections) in [
            ("rule", Vec::from_iter(rules)),
            ("subscribers", Vec::from_iter(tables)),
            ("subscriber", Vec::from_iter(exceptions)),
        ] {
            if !sections.is_empty() {
                root.serialize_entry(key, &sections)?;
            }
        }
        root.end()
    }
}
