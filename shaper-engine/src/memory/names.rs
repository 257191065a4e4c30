//! The names behind the ids that keys have for interfaces and cgroups.

use std::sync::{Arc, Mutex, MutexGuard};

use shaper_policy::compile::name_id;

/// It keeps the name of a device or cgroup that has gone, since its quota may still be running.
#[derive(Clone, Default)]
pub struct Names(Arc<Mutex<foldhash::HashMap<u32, String>>>);

impl Names {
    pub fn learn(&self, name: &str) {
        self.lock().insert(name_id(name), name.into());
    }

    pub fn of(&self, id: u32) -> Option<String> {
        self.lock().get(&id).cloned()
    }

    fn lock(&self) -> MutexGuard<'_, foldhash::HashMap<u32, String>> {
        self.0.lock().expect("a lookup does not panic")
    }
}
