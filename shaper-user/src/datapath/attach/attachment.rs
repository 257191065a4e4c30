//! What `status` tells of an interface.

use std::iter;

use serde::{Deserialize, Serialize};

use super::site::Point;
use crate::{
    host::netlink::Device,
    policy::syntax::values::{Direction, Hook},
};

/// How one interface is hooked, or why it is not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub name: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub alternative_names: Vec<String>,
    pub index: u32,
    pub hook: Hook,
    pub why: String,
    pub attached: Vec<Point>,
    pub queues: Vec<Queue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Why the limits may not do here what their author expects.
    #[serde(default)]
    pub warnings: Vec<String>,
}

/// Where an interface's packets wait.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queue {
    pub direction: Direction,
    pub device: String,
    pub index: u32,
}

impl Attachment {
    /// With nothing attached yet.
    pub(super) fn new(device: &Device, hook: Hook) -> Self {
        Self {
            name: device.name.clone(),
            alternative_names: device.alternative_names.clone(),
            index: device.index,
            hook,
            why: "as configured".into(),
            attached: Vec::new(),
            queues: Vec::new(),
            error: None,
            warnings: Vec::new(),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        iter::once(&self.name).chain(&self.alternative_names).map(String::as_str)
    }

    /// Whether they differ at most in their names, queues and warnings.
    pub fn is_hooked_like(&self, other: &Self) -> bool {
        (self.hook, &self.why, &self.attached, &self.error)
            == (other.hook, &other.why, &other.attached, &other.error)
    }

    /// Such as `xdp, tc-egress`.
    pub fn points(&self) -> String {
        Vec::from_iter(self.attached.iter().map(|point| point.name())).join(", ")
    }
}

impl Queue {
    pub(super) fn new(direction: Direction, on: &Device) -> Self {
        Self { direction, device: on.name.clone(), index: on.index }
    }
}
