//! What shaper needs of a kernel. Each is tried, since vendors add to old kernels and leave out of new ones.

use anyhow::{Context, Result, ensure};
use aya::{
    maps::MapType,
    programs::ProgramType,
    sys::{BpfHelper, is_helper_supported, is_map_supported, is_program_supported},
};

use super::{check_capabilities, read_cookie};

enum Probe {
    Program(ProgramType),
    Map(MapType),
    Helper(ProgramType, BpfHelper),
    NamespaceCookie,
}

/// All else that every policy needs is older than these.
const REQUIREMENTS: [(&str, Probe); 9] = {
    use Probe::*;
    use ProgramType::{SchedClassifier, Xdp};
    [
        ("XDP programs", Program(Xdp)),
        ("TC programs", Program(SchedClassifier)),
        ("BPF ring buffers", Map(MapType::RingBuf)),
        ("SO_NETNS_COOKIE", NamespaceCookie),
        ("bpf_loop", Helper(Xdp, BpfHelper::BPF_FUNC_loop)),
        ("bpf_xdp_get_buff_len", Helper(Xdp, BpfHelper::BPF_FUNC_xdp_get_buff_len)),
        ("bpf_xdp_load_bytes", Helper(Xdp, BpfHelper::BPF_FUNC_xdp_load_bytes)),
        ("bpf_xdp_store_bytes", Helper(Xdp, BpfHelper::BPF_FUNC_xdp_store_bytes)),
        ("bpf_skb_set_tstamp", Helper(SchedClassifier, BpfHelper::BPF_FUNC_skb_set_tstamp)),
    ]
};

impl Probe {
    fn succeeds(&self) -> Result<bool> {
        Ok(match *self {
            Self::Program(kind) => is_program_supported(kind)?,
            Self::Map(kind) => is_map_supported(kind)?,
            Self::Helper(kind, helper) => is_helper_supported(kind, helper)?,
            Self::NamespaceCookie => read_cookie().is_ok(),
        })
    }
}

/// Names the privileges that this process lacks, or else all that the kernel does.
pub fn check() -> Result<()> {
    check_capabilities()?;
    let mut missing = Vec::new();
    for (name, probe) in &REQUIREMENTS {
        let barred = "cannot use eBPF: the kernel needs CONFIG_BPF_SYSCALL, and a container or a \
                      security module must allow the `bpf` system call";
        if !probe.succeeds().context(barred)? {
            missing.push(*name);
        }
    }
    ensure!(
        missing.is_empty(),
        "this kernel lacks {}; Linux 6.1 has all that shaper needs",
        missing.join(", ")
    );
    Ok(())
}
