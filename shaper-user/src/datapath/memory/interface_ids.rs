//! Keys name an interface by an id that follows from its name, so that they outlast the device.

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use aya::maps::{HashMap, MapData};

use crate::datapath::bpf::programs::Programs;

pub fn interface_id(name: &str) -> u32 {
    xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as u32
}

/// The way back from an id, also for an interface that has gone and whose quota is still running.
#[derive(Clone, Default)]
pub struct Names(Arc<Mutex<foldhash::HashMap<u32, String>>>);

impl Names {
    pub fn learn(&self, name: &str) {
        self.lock().insert(interface_id(name), name.into());
    }

    pub fn of(&self, id: u32) -> Option<String> {
        self.lock().get(&id).cloned()
    }

    fn lock(&self) -> MutexGuard<'_, foldhash::HashMap<u32, String>> {
        self.0.lock().expect("a lookup does not panic")
    }
}

fn ids(programs: &mut Programs) -> Result<HashMap<&mut MapData, u32, u32>> {
    Ok(programs.map("INTERFACES")?.try_into()?)
}

/// Tells the programs the id behind each interface's index.
pub fn introduce(programs: &mut Programs, interfaces: &[(u32, String)]) -> Result<()> {
    let mut ids = ids(programs)?;
    Ok(interfaces.iter().try_for_each(|(index, name)| ids.insert(index, interface_id(name), 0))?)
}

/// `interfaces` are in the order of their indices.
pub fn keep_only(programs: &mut Programs, interfaces: &[(u32, String)]) -> Result<()> {
    let mut ids = ids(programs)?;
    let is_gone = |index: &u32| interfaces.binary_search_by_key(index, |it| it.0).is_err();
    let gone = Vec::from_iter(ids.keys().flatten().filter(is_gone));
    Ok(gone.iter().try_for_each(|index| ids.remove(index))?)
}
