//! Tells the programs the id and the network behind each interface's index.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use shaper_common::abi::ban::Network;
use shaper_policy::compile::name_id;

use super::programs::Programs;

fn ids(programs: &mut Programs) -> Result<HashMap<&mut MapData, u32, u32>> {
    Ok(programs.map("INTERFACES")?.try_into()?)
}

/// An interface's id follows from the first of its names.
pub fn introduce(programs: &mut Programs, interfaces: &[(u32, String)]) -> Result<()> {
    let mut ids = ids(programs)?;
    let mut primary = interfaces.chunk_by(|a, b| a.0 == b.0).map(|names| &names[0]);
    Ok(primary.try_for_each(|(index, name)| ids.insert(index, name_id(name), 0))?)
}

pub fn set_networks(programs: &mut Programs, networks: &BTreeMap<u32, Network>) -> Result<()> {
    let mut map = HashMap::<_, u32, [u32; 2]>::try_from(programs.map("NETWORKS")?)?;
    let gone = Vec::from_iter(map.keys().flatten().filter(|index| !networks.contains_key(index)));
    gone.iter().try_for_each(|index| map.remove(index))?;
    Ok(networks.iter().try_for_each(|(index, it)| map.insert(index, [it.kind, it.id], 0))?)
}

/// `interfaces` are in the order of their indices.
pub fn keep_only(programs: &mut Programs, interfaces: &[(u32, String)]) -> Result<()> {
    let mut ids = ids(programs)?;
    let is_gone = |index: &u32| interfaces.binary_search_by_key(index, |it| it.0).is_err();
    let gone = Vec::from_iter(ids.keys().flatten().filter(is_gone));
    Ok(gone.iter().try_for_each(|index| ids.remove(index))?)
}
