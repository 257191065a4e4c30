//! Containers, whose limits come from their runtime and not from the policy.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::rule::Rule;
use crate::syntax::quantity::Rate;

/// The containers, by the interface index of their device on the host.
pub type Containers = BTreeMap<u32, Container>;

/// One interface of a container, and what it may send and receive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Container {
    pub endpoint: Endpoint,
    /// What reports call it.
    pub name: String,
    /// The host's end of its veth. A later device may have this name or this index, but hardly both.
    pub device: String,
    pub index: u32,
    pub limits: Limits,
    /// Why its packets cannot be delayed.
    pub policed_because: Option<String>,
}

/// How a runtime names a container's interface. CNI calls this an attachment.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Endpoint {
    pub network: String,
    pub id: String,
    pub ifname: String,
}

/// The directions are the container's: its ingress is the egress of its device on the host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    pub ingress: Option<Bandwidth>,
    pub egress: Option<Bandwidth>,
    pub pool: Option<String>,
    /// As in a rule. It matters only while the container is policed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clamp_window: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub measure: Option<bool>,
}

impl Limits {
    pub fn is_empty(&self) -> bool {
        self.ingress.is_none() && self.egress.is_none() && self.pool.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bandwidth {
    pub rate: Rate,
    /// With none, the bucket has the default capacity.
    pub burst_bytes: Option<u64>,
}

/// The rule that limits a container under the policy in force.
#[derive(Debug)]
pub struct ContainerRule {
    /// `None` if the container's only limit is a pool that the policy lacks.
    pub rule: Option<Arc<Rule>>,
    /// No `[[interface]]` names its device, so the policy's own rules do not apply there.
    pub is_apart: bool,
    pub warnings: Vec<String>,
}

impl Container {
    /// Its name, with its device's after it if that is needed to tell it from others.
    pub fn free_name(&self, is_taken: impl Fn(&str) -> bool) -> String {
        let mut name = self.name.clone();
        while is_taken(&name) {
            name = format!("{name}@{}", self.device);
        }
        name
    }
}
