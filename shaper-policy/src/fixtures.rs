//! Policies from short texts, for the tests of all crates.

use std::{path::PathBuf, sync::Arc};

use crate::{
    Policy, Source,
    syntax::{
        files::{Files, Missing},
        problems::Problems,
    },
};

pub fn source(text: &str, files: &[(&str, &str)]) -> Source {
    let file = |text: &str| Arc::new(text.to_owned().into());
    let files = Files(
        files.iter().map(|(name, text)| (PathBuf::from("/").join(name), file(text))).collect(),
    );
    Source { path: "/policy".into(), text: file(text), files }
}

pub fn check(sections: &str, files: &[(&str, &str)]) -> Result<(Policy, Problems), Problems> {
    source(&format!("interface = [{{ name = 'eth0' }}]\n{sections}"), files).check(Missing::Refuse)
}

/// A policy for `eth0`.
pub fn policy(sections: &str) -> Policy {
    policy_with(sections, &[])
}

/// With more keys in the section of `eth0`.
pub fn policy_on(keys: &str, sections: &str) -> Policy {
    check_on(keys, sections).unwrap().0
}

pub fn check_on(keys: &str, sections: &str) -> Result<(Policy, Problems), Problems> {
    source(&format!("[[interface]]\nname = 'eth0'\n{keys}\n{sections}"), &[]).check(Missing::Refuse)
}

pub fn policy_with(sections: &str, files: &[(&str, &str)]) -> Policy {
    check(sections, files).unwrap().0
}
