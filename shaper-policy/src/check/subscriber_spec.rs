//! A subscriber that comes from `subscriber add` or a `[[subscriber]]` section, and not from a row.

use serde_json::Value as Json;
use shaper_common::abi::id::Id;

use crate::{
    model::{
        policy::{Exception, Policy},
        subscribers::{Origin, Service, Subscriber, SubscriberFile, misplaced},
    },
    syntax::{
        fields::Fields,
        problems::{Fault, suggest},
        values::{FileName, List, Name, Net, Value},
    },
};

/// All that a row would say about a subscriber.
#[derive(Default)]
pub struct SubscriberSpec {
    addresses: Option<List<Net>>,
    circuit_name: Option<Name>,
    parent_node: Option<Name>,
    /// That of the section whose defaults it takes.
    file: Option<FileName>,
    pub fields: Fields,
}

impl SubscriberSpec {
    pub fn set(&mut self, key: &str, json: &Json) -> Result<(), String> {
        fn read<T: Value>(key: &str, json: &Json) -> Result<Option<T>, String> {
            let value = (!json.is_null()).then(|| T::read(json)).transpose();
            value.map_err(|why| format!("{key}: {why}"))
        }
        match key {
            "addresses" => self.addresses = read(key, json)?,
            "circuit_name" => self.circuit_name = read(key, json)?,
            "parent_node" => self.parent_node = read(key, json)?,
            "file" => self.file = read(key, json)?,
            "address" => return Err("unknown key `address`; did you mean `addresses`?".into()),
            _ => self.fields.set(key, json)?,
        }
        Ok(())
    }

    pub(super) fn has_only_fields(&self) -> bool {
        let Self { addresses, circuit_name, parent_node, file, fields: _ } = self;
        addresses.is_none() && circuit_name.is_none() && parent_node.is_none() && file.is_none()
    }

    /// `table` is that of the subscriber that it replaces. Where there are no `tables`, it adds one.
    pub(super) fn resolve(
        &self,
        name: &str,
        table: Option<usize>,
        tables: &mut Vec<SubscriberFile>,
        policy: &Policy,
    ) -> Result<(Subscriber, Exception), Fault> {
        let addresses = self.addresses.clone().filter(|list| !list.0.is_empty());
        let List(addresses) = addresses.ok_or(("addresses", "needs `addresses`".into()))?;
        if let Some(fault) = misplaced(&self.fields).next() {
            return Err(fault);
        }
        if tables.is_empty() {
            tables.push(SubscriberFile::default());
        }
        let (table, mut own) = (self.table_among(tables, table)?, self.fields.clone());
        if let Some(Name(node)) = &self.parent_node {
            if own.pool.is_some() {
                return Err(("pool", "`pool` and `parent_node` mean the same: give one".into()));
            }
            let pool = policy.pool_for_node(&tables[table], "", node).ok_or_else(|| {
                let hint = policy.suggest_pool(node);
                ("parent_node", format!("parent node `{node}` is unknown; {hint}"))
            })?;
            own.pool = pool.map(|name| Name(name.into()));
        }
        // Its own rate for both ways counts for more than a default for one.
        for (both, sides) in [
            (own.rate.take(), [&mut own.download, &mut own.upload]),
            (own.min_rate.take(), [&mut own.min_download, &mut own.min_upload]),
        ] {
            sides.into_iter().for_each(|side| *side = side.or(both));
        }
        let service = Service::new(own.or(&tables[table].defaults), Origin::Added)?;
        let subscriber = Subscriber {
            name: name.into(),
            id: Id::of_subscriber(name),
            circuit: self.circuit_name.clone().map(|Name(name)| name),
            addresses,
            table,
            origin: Origin::Added,
            service: None,
        };
        Ok((subscriber, Exception { own, service }))
    }

    fn table_among(&self, tables: &[SubscriberFile], own: Option<usize>) -> Result<usize, Fault> {
        let those = |is_meant: &dyn Fn(&SubscriberFile) -> bool| {
            Vec::from_iter((0..tables.len()).filter(|index| is_meant(&tables[*index])))
        };
        let meant = match (&self.file, own) {
            (Some(FileName(whole)), _)
                if tables.iter().any(|it| it.path.as_ref() == Some(whole)) =>
            {
                those(&|table| table.path.as_ref() == Some(whole))
            }
            (Some(FileName(end)), _) => {
                those(&|table| table.path.as_ref().is_some_and(|path| path.ends_with(end)))
            }
            (None, Some(own)) => vec![own],
            (None, None) => those(&|table| table.path.is_none() || tables.len() == 1),
        };
        let [table] = meant[..] else {
            let paths = tables.iter().filter_map(|table| table.path.as_ref()?.to_str());
            let cure = "`file` has to name the file of one [[subscribers]] section";
            return Err(("file", format!("{cure}; {}", suggest("", paths))));
        };
        Ok(table)
    }
}
