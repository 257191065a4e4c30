//! The places where a program can run, and how a daemon marks what it puts there.

use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Point {
    Xdp,
    XdpGeneric,
    TcIngress,
    TcEgress,
    /// The last filter on ingress, which hands delayed packets to the IFB.
    Divert,
}

impl Point {
    pub const ALL: [Self; 5] =
        [Self::Xdp, Self::XdpGeneric, Self::TcIngress, Self::TcEgress, Self::Divert];

    pub fn name(self) -> &'static str {
        match self {
            Self::Xdp => "xdp",
            Self::XdpGeneric => "xdp-generic",
            Self::TcIngress => "tc-ingress",
            Self::TcEgress => "tc-egress",
            Self::Divert => "divert",
        }
    }

    pub fn is_xdp(self) -> bool {
        matches!(self, Self::Xdp | Self::XdpGeneric)
    }
}

/// A hook of one device, by the device's index.
pub type Site = (u32, Point);

/// Tells what the daemons of one run directory make from what others do.
pub fn instance(run_dir: Option<&Path>) -> u16 {
    xxhash_rust::xxh3::xxh3_64(run_dir.map_or(&[], |it| it.as_os_str().as_encoded_bytes())) as u16
}
