//! Makes pools of the nodes of networks. A `[[pool]]` with a node's name overrides some of its keys.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde_json::Value as Json;

use crate::{
    model::{limits::MAX_POOLS, nodes::NodeKeys, policy::Policy, subscribers::SubscriberFile},
    syntax::{
        network::Node,
        problems::{Place, Problems},
        section::Section,
        values::Name,
    },
};

/// Gives the `[[pool]]` sections that name no node, followed by a section for each node.
pub fn join<'a>(
    pools: Vec<Section>,
    tables: impl Iterator<Item = &'a SubscriberFile>,
    policy: &mut Policy,
    problems: &mut Problems,
) -> Vec<Section> {
    let (mut nodes, mut seen) = (Vec::new(), HashSet::default());
    let mut places = HashMap::<&str, Place>::default();
    for table in tables {
        let Some(network) = table.network.as_ref().filter(|it| seen.insert(&it.path)) else {
            continue;
        };
        // The section's pool is above the tree, unless it is a part of it.
        let top = table.defaults.pool.as_ref().map(|Name(name)| name);
        let top = top.filter(|top| network.nodes.iter().all(|node| node.name != **top));
        for Node { name, parent, rates, line } in &network.nodes {
            let place = Place::new(&network.path, Some(*line));
            if let Some(other) = places.insert(name, place.clone()) {
                problems.error(place, format!("node `{name}`: the name is taken, at {other}"));
                continue;
            }
            let parent = parent.map(|parent| &network.nodes[parent].name).or(top);
            nodes.push((name, place, NodeKeys::new(parent, *rates)));
        }
    }
    let (mut sections, mut overrides) = (Vec::new(), HashMap::default());
    for section in pools {
        let name: Option<Name> = section.get("name", &mut Problems::default());
        match name.filter(|it| places.contains_key(&*it.0) && !overrides.contains_key(&it.0)) {
            Some(Name(name)) => drop(overrides.insert(name, section)),
            None => sections.push(section),
        }
    }
    if let Some((_, place, _)) = nodes.get(MAX_POOLS - sections.len()) {
        problems.error(place.clone(), format!("pools and nodes are over the limit of {MAX_POOLS}"));
        nodes.truncate(MAX_POOLS - sections.len());
    }
    for (name, place, keys) in nodes {
        let mut section = overrides.remove(name).unwrap_or_else(|| {
            let line = place.line.unwrap_or_default();
            Section { place, entries: vec![("name".into(), line, Json::from(&**name))] }
        });
        let line = section.place.line.unwrap_or_default();
        let lacking = keys.beside(|key| section.has(key));
        section.entries.extend(lacking.into_iter().map(|(key, value)| (key.into(), line, value)));
        sections.push(section);
        Arc::make_mut(&mut policy.nodes).insert(name.clone(), keys);
    }
    sections
}
