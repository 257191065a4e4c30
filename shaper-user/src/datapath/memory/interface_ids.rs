//! Keys name an interface by an id that follows from its name, so that they outlast the device.

use std::sync::{Arc, Mutex, MutexGuard};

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
