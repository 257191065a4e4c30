//! Which devices are stacked on which.

use std::collections::{BTreeMap, BTreeSet};

use super::netlink::Device;

/// The devices of a namespace. A bridge or bond is above its ports, and a VLAN or macvlan above its
/// parent.
pub struct Topology {
    devices: BTreeMap<u32, Device>,
    /// Pairs of a lower device and one directly above it.
    edges: BTreeSet<(u32, u32)>,
    /// Pairs of a master and one of its ports.
    ports: BTreeSet<(u32, u32)>,
}

impl Topology {
    pub fn new(devices: Vec<Device>) -> Self {
        let ports =
            BTreeSet::from_iter(devices.iter().filter_map(|it| Some((it.master?, it.index))));
        let children = devices.iter().filter_map(|it| Some((it.parent?, it.index)));
        let edges = ports.iter().map(|&(master, port)| (port, master)).chain(children).collect();
        Self { devices: devices.into_iter().map(|it| (it.index, it)).collect(), edges, ports }
    }

    /// In the order of their indices.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.devices.values()
    }

    pub fn get(&self, index: u32) -> Option<&Device> {
        self.devices.get(&index)
    }

    pub fn ports(&self, master: &Device) -> impl Iterator<Item = &Device> {
        self.paired_with(&self.ports, master.index)
    }

    pub fn directly_above(&self, lower: &Device) -> impl Iterator<Item = &Device> {
        self.paired_with(&self.edges, lower.index)
    }

    /// At any height.
    pub fn above(&self, lower: &Device) -> Vec<&Device> {
        let (mut found, mut pending) =
            (BTreeMap::new(), Vec::from_iter(self.directly_above(lower)));
        while let Some(upper) = pending.pop() {
            if found.insert(upper.index, upper).is_none() {
                pending.extend(self.directly_above(upper));
            }
        }
        found.into_values().collect()
    }

    /// Whether they are the same device, or one is stacked on the other.
    pub fn share_packets(&self, one: &Device, other: &Device) -> bool {
        one == other || self.above(one).contains(&other) || self.above(other).contains(&one)
    }

    fn paired_with<'a>(
        &'a self,
        pairs: &'a BTreeSet<(u32, u32)>,
        index: u32,
    ) -> impl Iterator<Item = &'a Device> {
        pairs.range((index, 0)..=(index, u32::MAX)).filter_map(|(_, other)| self.get(*other))
    }
}
