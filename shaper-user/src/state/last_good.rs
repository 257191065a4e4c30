//! A copy of the running policy that outlasts a stop and a reboot. A start takes the live changes to
//! subscribers from it, or all of it if the files are refused.

use std::{
    path::Path,
    sync::{Arc, Weak},
};

use anyhow::{Context, Error, Result};
use shaper_policy::{Policy, syntax::files::Files};

use super::{
    desired::{DesiredState, Layers},
    policy_store::{Pending, PolicyStore},
};

pub struct LastGood {
    store: PolicyStore,
    /// The effective policy of the last save.
    saved: Weak<Policy>,
}

impl LastGood {
    /// Each policy file has its own, so that a trial with another does not replace that of the service.
    pub fn new(data_dir: &Path, file: &Path) -> Self {
        Self { store: PolicyStore::lasting(data_dir, file), saved: Weak::new() }
    }

    /// `None` also if it has nothing that the files with this `origin` lack.
    pub fn load(&self, origin: Option<&str>, at_hand: &Files) -> Result<Option<Layers>> {
        let saved = self.store.load_unless_plain(origin, at_hand)?;
        saved.map(|it| Ok(it.desired?.layers)).transpose()
    }

    pub fn set_aside(&self, why: &Error) -> Error {
        self.store.set_policy_aside(why)
    }

    /// Returns once it is on the disk. A change that awaits a confirmation is left out.
    pub fn save(&mut self, desired: &DesiredState) -> Result<()> {
        let layers = desired.confirmed();
        if self.saved.as_ptr() != Arc::as_ptr(&layers.effective) || !self.store.is_complete() {
            let saved = self.store.prepare_layers(layers).and_then(Pending::commit);
            saved.context("a reboot would lose the latest live changes")?;
            self.saved = Arc::downgrade(&layers.effective);
        }
        Ok(())
    }
}
