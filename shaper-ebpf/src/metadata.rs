//! Reads a packet's tunnel, mark and cgroup, in the programs of a policy that asks for any.
//!
//! Searching the policy takes much of the stack, and so do parsing and finding a socket. So each is
//! a global function of its own.

use aya_ebpf::bindings::{__sk_buff, xdp_md};
use shaper_common::{
    abi::compiled_policy::{Generation, Header, NONE},
    classify::{Hook, MAX_CGROUP_LEVELS, Metadata},
    parse::Envelope,
    stages::job::Job,
};

use crate::{
    context::{Context, Paged, Tc, Xdp},
    kernel::Kernel,
    runner::{RawJob, job_at},
    socket,
};

/// The hook of a program that reads no metadata.
#[derive(Clone, Copy)]
pub struct Headers;

impl Hook for Headers {
    const HAS_METADATA: bool = false;
}

/// There is no socket and no mark yet.
impl Hook for Xdp {
    const HAS_METADATA: bool = true;

    #[inline(always)]
    fn open_tunnel(self, generation: Generation, job: &mut Job) {
        if let Some(kind) = tunnel_of(generation, job) {
            open_tunnel_xdp(self.0, kind, raw(job));
        }
    }
}

impl Hook for Tc {
    const HAS_METADATA: bool = true;

    #[inline(always)]
    fn open_tunnel(self, generation: Generation, job: &mut Job) {
        if let Some(kind) = tunnel_of(generation, job) {
            open_tunnel_tc(self.skb, kind, raw(job), self.egress);
        }
        // Only now is it known how many headers each segment repeats.
        self.split(&mut job.packet);
    }

    #[inline(always)]
    fn read_socket(self, generation: Generation, header: &Header, job: &mut Job) {
        if header.flags & Header::MARKS != 0 {
            job.metadata.mark = self.firewall_mark();
        }
        if self.egress && header.flags & Header::CGROUPS_OUT != 0 {
            meet_senders_cgroups(self.skb, generation.0, raw(job));
        } else if !self.egress
            && header.flags & Header::CGROUPS_IN != 0
            // A tenant's packet must not be taken for one to this host's sockets.
            && job.metadata.is_inner == 0
            && let cgroup @ 1.. = find_receiver(self.skb, raw(job))
        {
            meet_receivers_cgroups(cgroup, generation.0, raw(job));
        }
    }
}

/// Starts the job's metadata afresh, and gives the kind of tunnel that its packet belongs to.
#[inline(always)]
fn tunnel_of(generation: Generation, job: &mut Job) -> Option<u32> {
    job.metadata = Metadata::default();
    Some(find_tunnel(generation.0, raw(job))).filter(|kind| *kind != NONE)
}

#[inline(always)]
fn raw(job: &mut Job) -> *mut RawJob {
    (&raw mut *job).cast()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_tunnel(generation: u64, job: *mut RawJob) -> u32 {
    // SAFETY: this is a global function.
    let Some(job) = (unsafe { job_at(job) }) else { return NONE };
    Metadata::tunnel_of(&Kernel::<true>, Generation(generation), &job.packet).unwrap_or(NONE)
}

#[inline(always)]
fn open_tunnel(context: impl Context, envelope: &Envelope, kind: u32, job: &mut Job) -> u32 {
    let vni = job.packet.enter_tunnel(kind, &Paged(context), envelope);
    (job.metadata.vni, job.metadata.is_inner) = (vni.unwrap_or_default(), vni.is_some().into());
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn open_tunnel_xdp(context: *mut xdp_md, kind: u32, job: *mut RawJob) -> u32 {
    // SAFETY: this is a global function.
    let Some(job) = (unsafe { job_at(job) }) else { return 0 };
    open_tunnel(Xdp(context), &Xdp(context).whole_envelope(), kind, job)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn open_tunnel_tc(
    skb: *mut __sk_buff,
    kind: u32,
    job: *mut RawJob,
    egress: bool,
) -> u32 {
    // SAFETY: this is a global function.
    let Some(job) = (unsafe { job_at(job) }) else { return 0 };
    let context = Tc { skb, egress, bare: false };
    open_tunnel(context, &context.envelope(), kind, job)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_receiver(skb: *mut __sk_buff, job: *mut RawJob) -> u64 {
    // SAFETY: this is a global function.
    let Some(job) = (unsafe { job_at(job) }) else { return 0 };
    socket::receivers_cgroup(Tc { skb, egress: false, bare: false }, &job.packet.key).unwrap_or(0)
}

/// `ancestor` gives the id of the cgroup at a level, and zero below the last.
#[inline(always)]
fn meet_cgroups(generation: u64, job: *mut RawJob, ancestor: impl Fn(u32) -> u32) -> u32 {
    for level in 0..MAX_CGROUP_LEVELS {
        let id @ 1.. = ancestor(level) else { break };
        meet_cgroup(generation, id, job);
    }
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn meet_senders_cgroups(skb: *mut __sk_buff, generation: u64, job: *mut RawJob) -> u32 {
    meet_cgroups(generation, job, |level| socket::senders_ancestor(skb, level))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn meet_receivers_cgroups(cgroup: u64, generation: u64, job: *mut RawJob) -> u32 {
    meet_cgroups(generation, job, |level| socket::ancestor(cgroup, level).unwrap_or(0))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn meet_cgroup(generation: u64, id: u32, job: *mut RawJob) -> u32 {
    // SAFETY: this is a global function.
    let Some(job) = (unsafe { job_at(job) }) else { return 0 };
    job.metadata.meet_cgroup(&Kernel::<true>, Generation(generation), id).is_some().into()
}
