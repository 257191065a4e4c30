//! Where a policy is to run, and the tables that lead from the host's numbers to the policy's names.

use std::collections::BTreeMap;

use shaper_common::{
    abi::{
        ban::Network,
        compiled_policy::{NONE, axis::tunnel_point, tunnel},
        key::Field,
    },
    parse::protocol,
};

use crate::{
    model::{conditions::Interfaces, policy::Policy, steps::Steps},
    syntax::{tunnel::Tunnel, values::TunnelKind},
};

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Host {
    /// By index. An interface comes once under each of its names, the primary one first.
    pub interfaces: Vec<(u32, String)>,
    /// By index: the interfaces that stand for one VLAN or VNI.
    pub networks: BTreeMap<u32, Network>,
    /// A packet may cross several of them on its way in or out.
    pub are_stacked: bool,
    /// The id and the path of each cgroup that the policy tells apart from its parent.
    pub cgroups: Vec<(u32, String)>,
}

/// The id of an interface or a cgroup in a bucket's key. It is a hash of the name, so a bucket
/// survives when the device or cgroup is made again.
pub fn name_id(name: &str) -> u32 {
    xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as u32
}

impl Host {
    pub fn with(interfaces: Vec<(u32, String)>) -> Self {
        Self { interfaces, ..Self::default() }
    }

    /// For each interface, all of its names.
    fn devices(&self) -> impl Iterator<Item = &[(u32, String)]> {
        self.interfaces.chunk_by(|a, b| a.0 == b.0)
    }

    /// Maps an interface index to a bit for each subscriber file that applies there. It is empty if
    /// all files apply everywhere.
    pub(super) fn files(&self, policy: &Policy) -> Steps {
        let tables: Vec<_> = policy.roster.tables.iter().map(|table| table.interfaces()).collect();
        let mut steps = Steps::default();
        if tables.iter().all(|table| table.0.is_none()) {
            return steps;
        }
        let files = |names: &[(u32, String)]| {
            let applies =
                |it: &Interfaces| it.0.is_none() || names.iter().any(|(_, name)| it.include(name));
            (0..).zip(&tables).filter(|(_, it)| applies(it)).map(|(file, _)| 1 << file).sum()
        };
        steps.set_from(0, files(&[]));
        for names in self.devices() {
            steps.set_from(names[0].0.into(), files(names));
            steps.set_from(u128::from(names[0].0) + 1, files(&[]));
        }
        steps
    }

    pub(super) fn cgroup_names(&self) -> Steps {
        at_points(self.cgroups.iter().map(|(id, path)| ((*id).into(), name_id(path))))
    }

    pub(super) fn tunnels(&self, policy: &Policy) -> Steps {
        let sections = self.devices().filter(|_| policy.has_tunnels()).filter_map(|names| {
            let mut sections = policy.interfaces.iter();
            let section =
                sections.find(|it| names.iter().any(|(_, name)| it.name.matches(name)))?;
            Some((u128::from(names[0].0) << 64, section))
        });
        at_points(sections.flat_map(|(interface, section)| {
            let points = section.tunnels.iter().flat_map(|tunnel| points(*tunnel));
            points.map(move |(point, kind)| (interface | u128::from(point), kind))
        }))
    }
}

fn points(Tunnel { kind, port }: Tunnel) -> impl Iterator<Item = (u64, u32)> {
    let (kind, protocols): (_, &[u8]) = match kind {
        TunnelKind::Vxlan => (tunnel::VXLAN, &[protocol::UDP]),
        TunnelKind::Geneve => (tunnel::GENEVE, &[protocol::UDP]),
        TunnelKind::Gtp => (tunnel::GTP, &[protocol::UDP]),
        TunnelKind::Gre => (tunnel::GRE, &[protocol::GRE]),
        TunnelKind::Ipip => (tunnel::IPIP, &[protocol::IPV4, protocol::IPV6]),
    };
    let port = port.map_or(0, |port| Field::DPORT.present(port.into()));
    protocols.iter().map(move |it| (tunnel_point(Field::PROTO.present((*it).into()), port), kind))
}

/// A function that has a value at these points only.
fn at_points(points: impl Iterator<Item = (u128, u32)>) -> Steps {
    let mut steps = Steps::default();
    for (point, value) in std::collections::BTreeMap::from_iter(points) {
        steps.set_from(point, value);
        steps.set_from(point + 1, NONE);
    }
    steps
}
