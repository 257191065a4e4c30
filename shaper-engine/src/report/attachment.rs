//! What `status` tells of an interface.

use std::{fmt, iter};

use serde::{Deserialize, Serialize};
use shaper_common::abi::side::Direction;
use shaper_policy::syntax::values::{Directions, Hook};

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
    /// The other hooks, which apply no rule and only follow TCP connections for window clamping.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub following: Vec<Point>,
    pub queues: Vec<Queue>,
    /// Only if the policy asks for one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bypass: Option<Bypass>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Why the limits may not do here what their author expects.
    pub warnings: Vec<String>,
}

/// Whether the frames that cross a port's bridge are forwarded in the driver.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bypass {
    pub active: bool,
    pub other_port: Option<String>,
    /// Why they take the bridge.
    pub why: Option<String>,
    /// Why the frames that it loses are not counted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uncounted: Option<String>,
    /// The indices of the ports that have its program.
    pub hooked: Vec<u32>,
}

impl Bypass {
    /// It is on, and counts what it loses.
    pub fn is_sound(&self) -> bool {
        self.active && self.uncounted.is_none()
    }

    pub fn is_attached(&self) -> bool {
        self.hooked.len() == 2
    }
}

impl fmt::Display for Bypass {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(why) = &self.why {
            return write!(f, "the bypass is off, so traffic takes the bridge: {why}");
        }
        write!(
            f,
            "the bypass forwards to and from {}",
            self.other_port.as_deref().unwrap_or_default()
        )?;
        self.uncounted.iter().try_for_each(|why| write!(f, ", and cannot count lost frames: {why}"))
    }
}

shaper_policy::words! {
    /// A place where a program can run.
    Point {
        Xdp = "xdp", XdpGeneric = "xdp-generic", TcIngress = "tc-ingress", TcEgress = "tc-egress",
        /// The last filter on ingress, which hands delayed packets to the IFB.
        Divert = "divert"
    }
}

impl Point {
    pub const ALL: [Self; 5] =
        [Self::Xdp, Self::XdpGeneric, Self::TcIngress, Self::TcEgress, Self::Divert];

    pub fn is_xdp(self) -> bool {
        matches!(self, Self::Xdp | Self::XdpGeneric)
    }

    pub fn direction(self) -> Direction {
        if self == Self::TcEgress { Direction::Egress } else { Direction::Ingress }
    }
}

/// Where an interface's packets wait.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queue {
    pub direction: Directions,
    pub device: String,
    pub index: u32,
}

impl Attachment {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        iter::once(&self.name).chain(&self.alternative_names).map(String::as_str)
    }

    /// The hooks that it needs, each with the index of its device.
    pub fn sites(&self) -> impl Iterator<Item = (u32, Point)> {
        let own = self.attached.iter().chain(&self.following).map(|point| (self.index, *point));
        own.chain(self.bypass.iter().flat_map(|it| &it.hooked).map(|port| (*port, Point::Xdp)))
    }

    /// Whether they differ at most in their names, queues, bypass and warnings.
    pub fn is_hooked_like(&self, other: &Self) -> bool {
        (self.hook, &self.why, &self.attached, &self.following, &self.error)
            == (other.hook, &other.why, &other.attached, &other.following, &other.error)
    }

    /// Such as `xdp, tc-egress`, or `xdp, tc-egress (follows TCP)`.
    pub fn points(&self) -> String {
        let limiting = self.attached.iter().map(|point| point.name().to_owned());
        let following = self.following.iter().map(|it| format!("{} (follows TCP)", it.name()));
        let bypass =
            self.bypass.iter().filter(|it| it.is_attached()).map(|_| "xdp (bypass)".to_owned());
        Vec::from_iter(bypass.chain(limiting).chain(following)).join(", ")
    }
}
