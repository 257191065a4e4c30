//! Tells the programs the id behind each interface's index.

use anyhow::Result;
use aya::maps::{HashMap, MapData};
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

/// `interfaces` are in the order of their indices.
pub fn keep_only(programs: &mut Programs, interfaces: &[(u32, String)]) -> Result<()> {
    let mut ids = ids(programs)?;
    let is_gone = |index: &u32| interfaces.binary_search_by_key(index, |it| it.0).is_err();
    let gone = Vec::from_iter(ids.keys().flatten().filter(is_gone));
    Ok(gone.iter().try_for_each(|index| ids.remove(index))?)
}
