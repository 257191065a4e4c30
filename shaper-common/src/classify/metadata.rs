//! What rules can ask about a packet beside its [`Key`]: its tunnel, its mark and its cgroup.

use bytemuck::{Pod, Zeroable};

use super::axis::value;
use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledPolicy, Generation, Header, NONE, axis},
        key::{Field, Key, Mask},
    },
    features::Features,
    machine::Machine,
    parse::{Packet, Vni},
    stages::{fragment, job::Job},
    steps::Lookup,
};

/// A cgroup that lies deeper counts as its ancestor at this level.
pub const MAX_CGROUP_LEVELS: u32 = 32;

/// Zeros for what a packet lacks, or the policy does not ask about.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Zeroable)]
pub struct Metadata {
    pub vni: Vni,
    /// Nonzero for the packet inside a tunnel, which may have no id.
    pub is_inner: u32,
    pub mark: u32,
    /// The ids of a cgroup and of its path: the nearest to the packet's socket that the policy knows.
    pub cgroup: u32,
    pub cgroup_name: u32,
    /// For a tunnel's packet that is a first fragment: the [hash](fragment::hash) of its datagram.
    pub outer_datagram: u64,
}

/// What the pipeline asks of the place where a packet is met.
pub trait Hook: Copy {
    /// It may leave a packet undecided, for another hook behind it.
    const BYPASSES: bool = false;

    /// Comes first. It starts the job's metadata, and may replace its packet with one in a tunnel.
    fn unwrap(self, _features: Features, _job: &mut Job) {}

    /// Adds the packet's mark and cgroup to the metadata, once a fragment has its ports.
    fn read_socket(self, _features: Features, _header: &Header, _job: &mut Job) {}

    /// Reads the job's TCP [segment](crate::parse::Segment).
    fn read_segment(self, _job: &mut Job) {}

    /// Copies the packet's headers into the job, for a [sample](crate::stages::defence::sample).
    fn copy_headers(self, _job: &mut Job) {}

    /// What an earlier hook has left of [`Ruling::charged_mark`](crate::ruling::Ruling::charged_mark).
    fn charged_mark(self) -> u16 {
        0
    }
}

/// One of [`tunnel`](crate::abi::compiled_policy::tunnel).
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tunnel(pub u32);

impl Tunnel {
    pub const NONE: Self = Self(NONE);
}

/// The kind of tunnel that the policy takes the job's packet for.
pub fn find_tunnel(machine: &impl Machine, job: &mut Job) -> Lookup<Tunnel> {
    let policy = machine.policy(job.generation);
    let (header, packet, key) = (policy.header()?, &job.packet, &job.packet.key);
    // A later fragment does not show the inner packet. It gets that from the first.
    let is_readable =
        packet.notes & !(Packet::FRAGMENT | Packet::SEALED) == 0 && !key.is_later_fragment();
    if header.flags & Header::TUNNELS == 0 || packet.is_tcp() || !is_readable {
        return Some(Tunnel::NONE);
    }
    if packet.is(Packet::FRAGMENT) {
        job.metadata.outer_datagram = fragment::hash(header, packet);
    }
    let point = axis::tunnel_point(key.get(Field::PROTO), key.get(Field::DPORT));
    let kind = value(machine, job.generation, axis::TUNNELS, [key.get(Field::INTERFACE), point]);
    Some(kind.map_or(Tunnel::NONE, Tunnel))
}

/// Where the running kernel has the fields that lead from a socket to its cgroups.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct KernelOffsets {
    pub socket_cgroup: u32,
    pub cgroup_level: u32,
    pub cgroup_ancestors: u32,
    pub cgroup_node: u32,
    pub node_id: u32,
}

impl Metadata {
    /// Takes note of one of the socket's cgroups, from the root down. The last that the policy knows
    /// stays. So one that is newer than the policy counts as its parent, and is limited all the same.
    pub fn meet_cgroup(
        &mut self,
        machine: &impl Machine,
        generation: Generation,
        id: u32,
    ) -> Option<()> {
        let name = value(machine, generation, axis::CGROUP_NAMES, [0, id.into()])?;
        (self.cgroup, self.cgroup_name) = (id, name);
        Some(())
    }

    /// Takes note of what [`Packet::enter_tunnel`] has given.
    pub fn enter_tunnel(&mut self, vni: Option<Vni>) {
        (self.vni, self.is_inner) = (vni.unwrap_or_default(), vni.is_some().into());
    }

    /// A hash of all that conditions look at, beside the packet's key.
    pub fn digest(&self, header: &Header, packet: &Packet) -> u64 {
        const WHOLE: Mask = Mask { v4: 0, fields: [!0; 2], src6: [0; 2], dst6: [0; 2] };
        let vni = if header.flags & Header::TESTS_VNI == 0 { 0 } else { self.vni.0 };
        let length = if header.flags & Header::TESTS_LENGTH == 0 { 0 } else { packet.frame_len() };
        let fields =
            [vni ^ u64::from(length) << 40, u64::from(self.mark) << 32 | u64::from(self.cgroup)];
        header.secret.hash(&Key { fields, ..Key::default() }, &WHOLE, 0)
    }

    /// Where a packet lies along an axis that few policies have. That of a mark has this mask.
    pub fn point(&self, packet: &Packet, axis: u32, mask: u32) -> u64 {
        match axis {
            axis::TTL => packet.key.get(Field::TTL),
            axis::KIND => packet.key.get(Field::KIND),
            axis::LENGTH => packet.frame_len().into(),
            axis::VNI => self.vni.0,
            axis::CGROUP => self.cgroup.into(),
            _ => (self.mark & mask).into(),
        }
    }

    /// Puts into a packet's key what `action` has in place of the interface, if anything.
    pub fn complete(&self, key: &mut Key, action: &CompiledAction) {
        if action.has(CompiledAction::PER_VNI) {
            key.replace(Field::INTERFACE, (self.vni.0 as u32).into());
            key.mark(Field::HAS_VNI, (self.vni != Vni::NONE).into());
        } else if action.has(CompiledAction::PER_CGROUP) {
            key.replace(Field::INTERFACE, self.cgroup_name.into());
        }
    }
}
