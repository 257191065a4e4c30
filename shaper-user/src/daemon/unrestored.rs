//! What was saved and cannot be read. None of it keeps the limits from coming into force.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use anyhow::{Error, Result};
use shaper_engine::report::status::{NotRestored, Stored};
use tracing::error;

use super::mutex::lock;

#[derive(Clone, Default)]
pub struct Unrestored(Arc<Mutex<BTreeMap<Stored, NotRestored>>>);

impl Unrestored {
    /// Notes the outcome of an attempt to read, and passes it on.
    pub fn track<T>(&self, what: Stored, read: Result<T>) -> Result<T> {
        self.note(what, read.as_ref().err());
        read
    }

    /// With no `failure`, it is missing no more.
    pub fn note(&self, what: Stored, failure: Option<&Error>) {
        let mut all = lock(&self.0);
        let was_missing = all.remove(&what).is_some();
        let Some(failure) = failure else { return };
        let missing = NotRestored { what, error: format!("{failure:#}") };
        if !was_missing {
            error!("going on without {missing}");
        }
        all.insert(what, missing);
    }

    pub fn has(&self, what: Stored) -> bool {
        lock(&self.0).contains_key(&what)
    }

    pub fn list(&self) -> Vec<NotRestored> {
        lock(&self.0).values().cloned().collect()
    }
}
