//! A subscriber that comes from `subscriber add` or a `[[subscriber]]` section, and not from a row.

use serde_json::Value as Json;
use shaper_common::abi::id::Id;

use crate::{
    model::{
        policy::{Exception, Policy},
        service::Service,
        subscribers::{Origin, Subscriber, SubscriberFile, misplaced},
    },
    syntax::{
        fields::Fields,
        keys::keys,
        mac::Devices,
        problems::{Fault, fault, suggest},
        values::{FileName, List, Name, Net},
    },
};

keys! {
    /// The keys that say who a subscriber is.
    struct Identity {
        addresses: List<Net>,
        circuit_name: Name,
        /// The names and MACs of its devices.
        devices: Devices,
        parent_node: Name,
        /// The file of the `[[subscribers]]` section whose defaults it takes.
        file: FileName,
    }
}

/// All that a row would say about a subscriber.
#[derive(Default)]
pub struct SubscriberSpec {
    identity: Identity,
    pub fields: Fields,
}

impl SubscriberSpec {
    pub fn set(&mut self, key: &str, json: &Json) -> Result<(), String> {
        match key {
            "address" => Err("unknown key `address`; did you mean `addresses`?".into()),
            _ if Self::is_of_identity(key) => self.identity.set(key, json),
            _ => self.fields.set(key, json),
        }
    }

    pub(super) fn is_of_identity(key: &str) -> bool {
        Identity::NAMES.contains(&key)
    }

    pub(super) fn has_only_fields(&self) -> bool {
        matches!(
            self.identity,
            Identity {
                addresses: None,
                circuit_name: None,
                devices: None,
                parent_node: None,
                file: None
            }
        )
    }

    /// `table` is the section of the subscriber that this one replaces. If there are no `tables`, it adds one.
    pub(super) fn resolve(
        &self,
        name: &str,
        table: Option<usize>,
        tables: &mut Vec<SubscriberFile>,
        policy: &Policy,
    ) -> Result<(Subscriber, Exception), Fault> {
        let addresses = self.identity.addresses.clone().filter(|list| !list.0.is_empty());
        let List(addresses) = addresses.ok_or(("addresses", "needs `addresses`".into()))?;
        if let Some(fault) = misplaced(&self.fields).next() {
            return Err(fault);
        }
        if tables.is_empty() {
            tables.push(SubscriberFile::default());
        }
        let (table, mut own) = (self.table_among(tables, table)?, self.fields.clone());
        if let Some(Name(node)) = &self.identity.parent_node {
            if own.pool.is_some() {
                fault!("pool", "`pool` and `parent_node` mean the same: give one");
            }
            let pool = policy.pool_for_node(&tables[table], "", node).ok_or_else(|| {
                let hint = policy.suggest_pool(node);
                ("parent_node", format!("parent node `{node}` is unknown; {hint}"))
            })?;
            own.pool = pool.map(|name| Name(name.into()));
        }
        let service_of =
            |own: &Fields| Service::of_row(policy, (table, &tables[table]), own.clone());
        let exception = Exception::new(own.by_side(), service_of)?;
        let subscriber = Subscriber {
            name: name.into(),
            id: Id::of_subscriber(name),
            circuit: self.identity.circuit_name.clone().map(|Name(name)| name),
            devices: self.identity.devices.clone().map(|it| it.0).unwrap_or_default(),
            addresses,
            table,
            origin: Origin::Added,
            service: None,
        };
        Ok((subscriber, exception))
    }

    fn table_among(&self, tables: &[SubscriberFile], own: Option<usize>) -> Result<usize, Fault> {
        let those = |is_meant: &dyn Fn(&SubscriberFile) -> bool| {
            Vec::from_iter((0..tables.len()).filter(|index| is_meant(&tables[*index])))
        };
        let meant = match (&self.identity.file, own) {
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
            let advice = "`file` has to name the file of one [[subscribers]] section";
            return Err(("file", format!("{advice}; {}", suggest("", paths))));
        };
        Ok(table)
    }
}
