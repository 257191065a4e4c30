//! Reads a packet's tunnel, mark and cgroup, in the programs of a policy that asks for any.

use aya_ebpf::bindings::{__sk_buff, xdp_md};
use shaper_common::{
    abi::compiled_policy::{CompiledPolicy, Generation, Header},
    classify::{Hook, Metadata},
    machine::Machine,
    parse::Envelope,
    stages::job::Job,
};

use crate::{
    context::{Context, Paged, Tc, Xdp},
    kernel::Kernel,
    runner::{RawJob, job_at},
    socket::{self, Cgroup},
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
        open_tunnel_xdp(self.0, generation.0, (&raw mut *job).cast());
    }
}

impl Hook for Tc {
    const HAS_METADATA: bool = true;

    #[inline(always)]
    fn open_tunnel(self, generation: Generation, job: &mut Job) {
        open_tunnel_tc(self.skb, generation.0, (&raw mut *job).cast(), self.egress);
        // Only now is it known how many headers each segment repeats.
        self.split(&mut job.packet);
    }

    #[inline(always)]
    fn read_socket(self, generation: Generation, job: &mut Job) {
        let read = if self.egress { read_sender } else { read_receiver };
        read(self.skb, generation.0, (&raw mut *job).cast());
    }
}

#[inline(always)]
fn open_tunnel(context: impl Context, envelope: &Envelope, generation: u64, job: &mut Job) {
    let policy = Kernel::<true>.policy(Generation(generation));
    let vni = Metadata::of_tunnel::<Kernel>(policy, &mut job.packet, &Paged(context), envelope);
    job.metadata = Metadata { vni: vni.unwrap_or_default(), ..Metadata::default() };
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn open_tunnel_xdp(context: *mut xdp_md, generation: u64, job: *mut RawJob) -> u32 {
    // SAFETY: this is a global function.
    let Some(job) = (unsafe { job_at(job) }) else { return 0 };
    open_tunnel(Xdp(context), &Xdp(context).whole_envelope(), generation, job);
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn open_tunnel_tc(
    skb: *mut __sk_buff,
    generation: u64,
    job: *mut RawJob,
    egress: bool,
) -> u32 {
    // SAFETY: this is a global function.
    let Some(job) = (unsafe { job_at(job) }) else { return 0 };
    let context = Tc { skb, egress, bare: false };
    open_tunnel(context, &context.envelope(), generation, job);
    1
}

#[inline(always)]
fn read_socket(context: Tc, generation: u64, job: &mut Job) -> Option<()> {
    let policy = Kernel::<true>.policy(Generation(generation));
    let header = policy.header()?;
    if header.flags & Header::MARKS != 0 {
        job.metadata.mark = context.firewall_mark();
    }
    if context.egress && header.flags & Header::CGROUPS_OUT != 0 {
        let ancestor = move |level| socket::senders_ancestor(context, level);
        job.metadata.find_cgroup::<Kernel>(policy, header, ancestor);
    } else if !context.egress && header.flags & Header::CGROUPS_IN != 0 {
        let cgroup = Cgroup::of_receiver(context, &job.packet.key)?;
        job.metadata.find_cgroup::<Kernel>(policy, header, move |level| cgroup.ancestor(level));
    }
    Some(())
}

macro_rules! socket_readers {
    ($($function:ident: egress $egress:literal;)*) => {$(
        #[unsafe(no_mangle)]
        #[inline(never)]
        extern "C" fn $function(skb: *mut __sk_buff, generation: u64, job: *mut RawJob) -> u32 {
            // SAFETY: this is a global function.
            let Some(job) = (unsafe { job_at(job) }) else { return 0 };
            read_socket(Tc { skb, egress: $egress, bare: false }, generation, job).is_some().into()
        }
    )*};
}

socket_readers! {
    read_sender: egress true;
    read_receiver: egress false;
}
