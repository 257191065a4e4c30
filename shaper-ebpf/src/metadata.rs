//! Reads a packet's tunnel, mark, cgroup, TCP segment and raw headers, in the programs of a policy that asks for any.
//!
//! Parsing takes much of the stack, and so does finding a socket. So each is a global function.

use aya_ebpf::bindings::{__sk_buff, xdp_md};
use shaper_common::{
    abi::{compiled_policy::Header, side::Direction, word::opaque},
    classify::{Hook, MAX_CGROUP_LEVELS, Metadata, Tunnel},
    features::Features,
    machine::Machine,
    parse::Envelope,
    stages::job::Job,
    steps::SlowSteps,
};

use crate::{
    context::{Anywhere, Context, Paged, Tc, Xdp},
    kernel::KERNEL,
    socket,
    steps::RawJob,
};

/// There is no socket and no mark yet.
impl Hook for Xdp {
    fn unwrap(self, features: Features, job: &mut Job) {
        if let Some(Tunnel(kind)) = tunnel_of(features, job) {
            open_tunnel_xdp(self.0, kind, RawJob::of(job));
        }
    }

    fn read_segment(self, job: &mut Job) {
        if job.packet.is_tcp() {
            read_segment_xdp(self.0, RawJob::of(job));
        }
    }

    fn copy_headers(self, job: &mut Job) {
        copy_headers_xdp(self.0, RawJob::of(job));
    }
}

impl Hook for Tc {
    fn unwrap(self, features: Features, job: &mut Job) {
        if let Some(Tunnel(kind)) = tunnel_of(features, job) {
            open_tunnel_tc(self.skb, kind, RawJob::of(job));
        }
        // Only now is it known how many headers each segment repeats.
        self.split(&mut job.packet);
    }

    fn read_socket(self, features: Features, header: &Header, job: &mut Job) {
        if features.is_asked(Features::MARKS, header) {
            job.metadata.mark = self.firewall_mark();
        }
        if self.direction == Direction::Egress {
            if features.is_asked(Features::CGROUPS_OUT, header) {
                meet_senders_cgroups(self.skb, RawJob::of(job));
            }
        } else if features.is_asked(Features::CGROUPS_IN, header)
            // A tenant's packet must not be taken for one to this host's sockets.
            && job.metadata.is_inner == 0
            && let cgroup @ 1.. = find_receiver(self.skb, RawJob::of(job))
        {
            meet_receivers_cgroups(cgroup, RawJob::of(job));
        }
    }

    fn read_segment(self, job: &mut Job) {
        if job.packet.is_tcp() {
            read_segment_tc(self.skb, RawJob::of(job));
        }
    }

    fn copy_headers(self, job: &mut Job) {
        copy_headers_tc(self.skb, RawJob::of(job));
    }

    fn charged_mark(self) -> u16 {
        self.find_charged_mark()
    }
}

/// Starts the job's metadata afresh, and gives the kind of tunnel that its packet belongs to.
fn tunnel_of(features: Features, job: &mut Job) -> Option<Tunnel> {
    if !features.has(Features::METADATA) {
        return None;
    }
    job.metadata = Metadata::default();
    features
        .has(Features::TUNNELS)
        .then(|| KERNEL.find_tunnel(job))
        .filter(|it| *it != Tunnel::NONE)
}

fn read_segment(context: impl Context, job: *mut RawJob) -> u32 {
    // SAFETY: both callers are global functions.
    let Some(job) = (unsafe { RawJob::open(job, Features::CONNECTIONS) }) else { return 0 };
    job.tcp.segment.read(&job.packet, &Anywhere(context)).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_segment_xdp(context: *mut xdp_md, job: *mut RawJob) -> u32 {
    read_segment(Xdp(context), job)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_segment_tc(skb: *mut __sk_buff, job: *mut RawJob) -> u32 {
    read_segment(Tc::ingress(skb), job)
}

fn copy_headers(context: impl Context, job: *mut RawJob) -> u32 {
    // SAFETY: both callers are global functions.
    let Some(job) = (unsafe { RawJob::open(job, Features::DEFENDED) }) else { return 0 };
    let (len, defence) = (job.packet.sampled_len(), &mut job.defence);
    // The verifier has to see that the length is neither zero nor too long.
    let last = opaque((len as usize).wrapping_sub(1));
    if last >= size_of_val(&defence.headers) {
        return 0;
    }
    // SAFETY: the length is checked.
    if unsafe { context.copy(0, defence.headers.as_mut_ptr().cast(), last as u32 + 1) } {
        defence.captured = len;
    }
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn copy_headers_xdp(context: *mut xdp_md, job: *mut RawJob) -> u32 {
    copy_headers(Xdp(context), job)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn copy_headers_tc(skb: *mut __sk_buff, job: *mut RawJob) -> u32 {
    copy_headers(Tc::ingress(skb), job)
}

fn open_tunnel(context: impl Context, envelope: Envelope, kind: u32, job: &mut Job) -> u32 {
    let envelope = &envelope.at_place_of(&job.packet);
    let vni = job.packet.enter_tunnel(&mut job.inner, kind, &Paged(context), envelope);
    job.metadata.enter_tunnel(vni);
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn open_tunnel_xdp(context: *mut xdp_md, kind: u32, job: *mut RawJob) -> u32 {
    // SAFETY: this is a global function.
    let Some(job) = (unsafe { RawJob::open(job, Features::TUNNELS) }) else { return 0 };
    open_tunnel(Xdp(context), Xdp(context).whole_envelope(), kind, job)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn open_tunnel_tc(skb: *mut __sk_buff, kind: u32, job: *mut RawJob) -> u32 {
    // SAFETY: this is a global function.
    let Some(job) = (unsafe { RawJob::open(job, Features::TUNNELS) }) else { return 0 };
    open_tunnel(Tc::ingress(skb), Tc::ingress(skb).envelope(), kind, job)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_receiver(skb: *mut __sk_buff, job: *mut RawJob) -> u64 {
    // SAFETY: this is a global function.
    let Some(job) = (unsafe { RawJob::open(job, Features::CGROUPS_IN) }) else { return 0 };
    socket::receivers_cgroup(Tc::ingress(skb), &job.packet.key).unwrap_or(0)
}

/// `ancestor` gives the id of the cgroup at a level, and zero below the last.
fn meet_cgroups(feature: Features, job: *mut RawJob, ancestor: impl Fn(u32) -> u32) -> u32 {
    if !KERNEL.features().has(feature) {
        return 0;
    }
    for level in 0..MAX_CGROUP_LEVELS {
        let id @ 1.. = ancestor(level) else { break };
        meet_cgroup(id, job);
    }
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn meet_senders_cgroups(skb: *mut __sk_buff, job: *mut RawJob) -> u32 {
    meet_cgroups(Features::CGROUPS_OUT, job, |level| socket::senders_ancestor(skb, level))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn meet_receivers_cgroups(cgroup: u64, job: *mut RawJob) -> u32 {
    meet_cgroups(Features::CGROUPS_IN, job, |level| socket::ancestor(cgroup, level).unwrap_or(0))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn meet_cgroup(id: u32, job: *mut RawJob) -> u32 {
    let cgroups = Features::CGROUPS_IN | Features::CGROUPS_OUT;
    // SAFETY: this is a global function.
    let Some(job) = (unsafe { RawJob::open(job, cgroups) }) else { return 0 };
    job.metadata.meet_cgroup(&KERNEL, job.generation, id).is_some().into()
}
