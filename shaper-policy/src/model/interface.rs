//! An `[[interface]]` section.

use std::fmt;

use crate::syntax::{
    fields::is_on,
    problems::Problems,
    section::Section,
    tunnel,
    tunnel::Tunnel,
    values::{Glob, Hook, List},
};

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Interface {
    pub name: Glob,
    pub hook: Hook,
    /// `delay` may replace a qdisc that somebody has configured.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub replace_qdisc: bool,
    /// Rules see the packets inside these.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tunnels: Vec<Tunnel>,
}

impl Interface {
    pub fn named(name: Glob) -> Self {
        Self { name, hook: Hook::Auto, replace_qdisc: false, tunnels: Vec::new() }
    }

    pub fn read(section: &Section, problems: &mut Problems) -> Option<Self> {
        section.allow_only(&["name", "hook", "replace_qdisc", "tunnels"], problems);
        let hook = section.get("hook", problems).unwrap_or(Hook::Auto);
        let name = section.require("name", problems)?;
        let replace_qdisc = is_on(section.get("replace_qdisc", problems));
        let List(tunnels) = section.get("tunnels", problems).unwrap_or(List(Vec::new()));
        if let Err(why) = tunnel::check_ports(&tunnels) {
            problems.error(section.place_of("tunnels"), why);
        }
        Some(Self { name, hook, replace_qdisc, tunnels })
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, hook, replace_qdisc, tunnels } = self;
        write!(f, "{name} ({hook}{}", if *replace_qdisc { ", replace_qdisc" } else { "" })?;
        tunnels.iter().try_for_each(|tunnel| write!(f, ", {tunnel}"))?;
        f.write_str(")")
    }
}
