//! Finds the ways in which traffic misses a device's hooks, or looks different there than expected.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
};

use shaper_common::abi::side::Direction;
use shaper_engine::report::attachment::{Attachment, Point};
use shaper_policy::Policy;

use super::coverage::{Coverage, Limited};
use crate::{
    host,
    host::netlink::{Device, Netlink},
};

/// For how many subscribers of a file the route is looked up.
const SAMPLES: usize = 64;
const MOST_NAMES: usize = 8;

/// `stacked` has the pairs of a limited device and a limited one above it.
pub fn add(
    attachments: &mut [Attachment],
    stacked: &[(u32, u32)],
    coverage: &Coverage,
    netlink: &Netlink,
) {
    let hidden = hidden_subscribers(coverage, netlink);
    for attachment in attachments {
        let Some(limited @ Limited { device, .. }) = coverage.get(attachment.index) else {
            continue;
        };
        let of_the_device = [
            bypassed_master(device, coverage),
            lone_bond_port(device, coverage),
            bypassed_parent(limited, attachment, coverage),
            charged_twice(attachment, stacked, coverage),
            unclamped_tunnels(limited),
            lost_challenges(limited, attachment),
        ];
        let of_subscribers = hidden.iter().filter(|(devices, _)| devices.contains(&device.index));
        let of_subscribers = of_subscribers.map(|(_, warning)| warning.clone());
        attachment.warnings.extend(of_the_device.into_iter().flatten().chain(of_subscribers));
    }
}

/// A bridge's own hooks see only what the host sends and receives through it.
fn bypassed_master(master: &Device, coverage: &Coverage) -> Option<String> {
    let ports = || coverage.topology.ports(master);
    let missed = if master.is_a("bridge") && ports().count() > 1 {
        "traffic that it forwards between its ports"
    } else if master.is_a("vrf") {
        "traffic that comes in by its ports"
    } else {
        return None;
    };
    let unlimited = list(ports().filter(|port| !coverage.includes(port)))?;
    Some(format!("{missed} does not pass its hooks; to limit that, name {unlimited}"))
}

fn lone_bond_port(port: &Device, coverage: &Coverage) -> Option<String> {
    let bond =
        coverage.topology.get(port.master?).filter(|it| it.is_a("bond") || it.is_a("team"))?;
    let others = list(coverage.topology.ports(bond).filter(|other| !coverage.includes(other)))?;
    let bond = (!coverage.includes(bond)).then_some(&bond.name)?;
    Some(format!(
        "traffic of {bond} also takes {others}, unlimited; to limit all of it, name {bond}"
    ))
}

/// What one macvlan sends to another enters the parent's TC ingress, but never its driver or its
/// egress. Between ipvlans it does not touch the parent at all.
fn bypassed_parent(
    parent: Limited,
    attachment: &Attachment,
    coverage: &Coverage,
) -> Option<String> {
    let sees_macvlans =
        parent.is_matched(Direction::Ingress) && !attachment.attached.contains(&Point::Xdp);
    let is_missed = |child: &&Device| match child.virtual_kind.as_deref() {
        Some("macvlan" | "macvtap") => !sees_macvlans,
        Some("ipvlan" | "ipvtap") => true,
        _ => false,
    };
    let children =
        Vec::from_iter(coverage.topology.directly_above(parent.device).filter(is_missed));
    let has_siblings = children.len() > 1;
    let unlimited = list(children.into_iter().filter(|it| has_siblings && !coverage.includes(it)))?;
    Some(format!(
        "traffic between the devices on top of it may not pass its hooks; to limit that, name {unlimited}"
    ))
}

fn charged_twice(
    lower: &Attachment,
    stacked: &[(u32, u32)],
    coverage: &Coverage,
) -> Option<String> {
    lower.attached.iter().find(|point| point.is_xdp())?;
    let uppers = stacked.iter().filter(|pair| pair.0 == lower.index);
    let uppers = list(uppers.filter_map(|pair| coverage.topology.get(pair.1)))?;
    Some(format!(
        "at XDP, a packet that also crosses {uppers} is charged twice; use the hook `auto` or `tc`"
    ))
}

/// The frames that XDP sends back have no other way into the peer.
fn lost_challenges(limited: Limited, attachment: &Attachment) -> Option<String> {
    let is_native = attachment.attached.contains(&Point::Xdp);
    (is_native && limited.device.is_a("veth") && limited.is_defended()).then(|| {
        "challenges to SYNs get through only if its peer has GRO or XDP on; use the hook `auto` or `tc`".into()
    })
}

fn unclamped_tunnels(limited: Limited) -> Option<String> {
    (!limited.entry.tunnels.is_empty() && limited.clamps())
        .then(|| "TCP inside its tunnels is policed, and cannot be clamped".into())
}

/// A warning for each file of subscribers that is limited only on the outside of what looks like a
/// NAT router, with the devices that it concerns.
fn hidden_subscribers(coverage: &Coverage, netlink: &Netlink) -> Vec<(Vec<u32>, String)> {
    let Coverage { policy, topology, .. } = coverage;
    let is_bridged = |device: &Device| {
        let master = device.master.and_then(|master| topology.get(master));
        master.is_some_and(|it| it.is_a("bridge") && topology.ports(it).count() > 1)
    };
    let files = policy.roster.tables.iter().enumerate().filter(|_| host::is_router());
    let warnings = files.filter_map(|(position, file)| {
        let routes =
            private_addresses(policy, position).filter_map(|it| netlink.specific_route(it));
        let inside = BTreeSet::from_iter(routes);
        let inside = Vec::from_iter(inside.into_iter().filter_map(|index| topology.get(index)));
        let interfaces = file.interfaces();
        let devices = coverage.limited().map(|it| it.device);
        let devices =
            Vec::from_iter(devices.filter(|it| it.names().any(|it| interfaces.include(it))));
        let sees_them = |device: &&Device| {
            is_bridged(device) || inside.iter().any(|other| topology.share_packets(device, other))
        };
        if devices.iter().any(sees_them) {
            return None;
        }
        let (path, inside) = (file.label(), list(inside)?);
        let warning = format!(
            "the subscribers of {path} have private addresses behind {inside}; if this host does \
             NAT, no packet here has their addresses and none is limited: put them on {inside}"
        );
        Some((devices.iter().map(|device| device.index).collect(), warning))
    });
    warnings.collect()
}

/// Those of some subscribers from all over a file.
fn private_addresses(policy: &Policy, file: usize) -> impl Iterator<Item = Ipv4Addr> {
    let all = &policy.roster.subscribers;
    let [start, end] = [file, file + 1].map(|file| all.partition_point(|it| it.table < file));
    let sample = all[start..end].iter().step_by((end - start).div_ceil(SAMPLES).max(1));
    sample.filter_map(|subscriber| {
        subscriber.addresses.iter().find_map(|net| match net.0.addr() {
            IpAddr::V4(address) if is_private(address) => Some(address),
            _ => None,
        })
    })
}

/// With the shared addresses of carrier-grade NAT, 100.64.0.0/10.
fn is_private(address: Ipv4Addr) -> bool {
    address.is_private() || matches!(address.octets(), [100, 64..128, ..])
}

/// `None` if there are none.
fn list<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Option<String> {
    let names = Vec::from_iter(devices.into_iter().map(|device| device.name.as_str()));
    match names.split_at_checked(MOST_NAMES) {
        Some((shown, rest @ [_, ..])) => {
            Some(format!("{} and {} more", shown.join(", "), rest.len()))
        }
        _ => (!names.is_empty()).then(|| names.join(", ")),
    }
}
