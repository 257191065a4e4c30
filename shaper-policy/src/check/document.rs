//! Reads a policy file, and reports everything that is wrong with it in one go.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::reader::{KINDS, Reader};
use crate::{
    model::{fleet::Fleet, policy::Policy},
    syntax::{
        files::{File, Files, Missing, Provenance},
        problems::{Place, Problems},
        sections::Sections,
    },
};

/// A policy's text, with that of the files it names.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    /// Where relative paths start, and what messages call the policy.
    #[serde(default = "Source::unnamed")]
    pub path: PathBuf,
    pub text: Arc<File>,
    #[serde(default)]
    pub files: Files,
}

impl Source {
    fn unnamed() -> PathBuf {
        "policy.toml".into()
    }

    pub fn open(path: &Path) -> Result<Self, Problems> {
        let text = File::read(path).map_err(Problems::of)?;
        let path = std::path::absolute(path).map_err(|error| Problems::of(error.to_string()))?;
        Ok(Self { path, text, files: Files::default() })
    }

    /// Checks a policy file, and bundles it with the files that it names, so that the daemon can
    /// check it again without a disk.
    pub fn with_its_files(path: &Path) -> Result<Self, Problems> {
        let source = Self::open(path)?;
        Ok(Self { files: source.check(Missing::ReadFromDisk)?.0.files, ..source })
    }

    /// Gives the policy with its warnings, or its errors and warnings.
    pub fn check(&self, missing: Missing) -> Result<(Policy, Problems), Problems> {
        self.read(self.sections()?, missing, Provenance::New, None)
    }

    /// Reads a policy that has been in force, perhaps under a version that checked less.
    pub fn restore(&self) -> Result<Policy, Problems> {
        let read = |provenance| self.read(self.sections()?, Missing::Refuse, provenance, None);
        Ok(read(Provenance::Saved).or_else(|_| read(Provenance::SavedByVersion01))?.0)
    }

    /// Checks a policy before it is sent to many nodes, each of which has its own `[fleet]`.
    #[cfg(feature = "fleet")]
    pub fn check_for_fleet(&self) -> Result<(Policy, Problems), Problems> {
        // The check asks only whether there is such a section.
        self.read(self.sections()?, Missing::ReadFromDisk, Provenance::New, Some(Fleet::default()))
    }

    /// Checks a policy that is meant for many nodes, and gives it the settings of one.
    pub fn check_for_node(&self, running: &Policy) -> Result<(Policy, Problems), Problems> {
        let sections = self.sections()?;
        let has_settings = sections.0.has("daemon");
        let (policy, mut problems) =
            self.read(sections, Missing::Refuse, Provenance::New, running.fleet.clone())?;
        let same_settings = !has_settings || policy.settings == running.settings;
        // Without passwords, so that no answer tells whether one was guessed.
        let same_fleet = json!(policy.fleet) == json!(running.fleet);
        for (section, _) in
            [("daemon", same_settings), ("fleet", same_fleet)].iter().filter(|it| !it.1)
        {
            let advice =
                format!("the fleet cannot change a node's [{section}]: leave that section out");
            problems.error(Place::new(&self.path, None), advice);
        }
        problems.finish(Policy {
            settings: running.settings.clone(),
            fleet: running.fleet.clone(),
            ..policy
        })
    }

    /// The `[fleet]` section alone, if that much can be read of a policy that is refused.
    pub fn fleet(&self) -> Option<Fleet> {
        let (mut sections, mut problems) = self.sections().ok()?;
        Fleet::read(&sections.take("fleet").pop()?, self.path.parent()?, &mut problems)
    }

    fn sections(&self) -> Result<(Sections, Problems), Problems> {
        let mut problems = Problems::default();
        match Sections::read(&self.path, &self.text, &KINDS, &mut problems) {
            Some(sections) => Ok((sections, problems)),
            None => Err(problems.sorted()),
        }
    }

    /// `fleet` is used unless the text has a `[fleet]` section.
    fn read(
        &self,
        (sections, problems): (Sections, Problems),
        missing: Missing,
        provenance: Provenance,
        fleet: Option<Fleet>,
    ) -> Result<(Policy, Problems), Problems> {
        let policy = Policy { files: self.files.clone(), fleet, ..Policy::default() };
        Reader::new(&self.path, missing, provenance, policy, problems).read(sections)
    }
}
