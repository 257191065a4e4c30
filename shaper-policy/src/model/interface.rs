//! An `[[interface]]` section.

use std::fmt;

use crate::syntax::{
    fields::is_on,
    keys::keys,
    problems::Problems,
    section::Section,
    tunnel,
    tunnel::Tunnel,
    values::{Glob, Hook, List, Switch},
};

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Interface {
    pub name: Glob,
    pub hook: Hook,
    /// `delay` may replace a qdisc that somebody has configured.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub replace_qdisc: bool,
    /// It is a port of a bridge, whose traffic is forwarded in the driver.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub bypass: bool,
    /// Rules see the packets inside these.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tunnels: Vec<Tunnel>,
}

keys! {
    struct InterfaceKeys {
        name: Glob,
        hook: Hook,
        replace_qdisc: Switch,
        bypass: Switch,
        tunnels: List<Tunnel>,
    }
}

impl Interface {
    pub fn named(name: Glob) -> Self {
        Self { name, hook: Hook::Auto, replace_qdisc: false, bypass: false, tunnels: Vec::new() }
    }

    pub fn read(section: &Section, problems: &mut Problems) -> Option<Self> {
        let mut keys = InterfaceKeys::default();
        section.read(|key, json| keys.set(key, json), problems);
        section.require("name", problems);
        let name = keys.name?;
        let List(tunnels) = keys.tunnels.unwrap_or(List(Vec::new()));
        if let Err(why) = tunnel::check_ports(&tunnels) {
            problems.error(section.place_of("tunnels"), why);
        }
        let hook = keys.hook.unwrap_or(Hook::Auto);
        Some(Self {
            name,
            hook,
            replace_qdisc: is_on(keys.replace_qdisc),
            bypass: is_on(keys.bypass),
            tunnels,
        })
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, hook, replace_qdisc, bypass, tunnels } = self;
        write!(f, "{name} ({hook}{}", if *replace_qdisc { ", replace_qdisc" } else { "" })?;
        f.write_str(if *bypass { ", bypass" } else { "" })?;
        tunnels.iter().try_for_each(|tunnel| write!(f, ", {tunnel}"))?;
        f.write_str(")")
    }
}
