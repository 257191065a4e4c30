//! Another program on a TC hook, which accepts every packet and so ends the chain, as Cilium's does.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::{errno::Errno, libc, net::if_::if_nametoindex};

use crate::net::Namespace;

const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const SCHED_CLS: u32 = 3;
const TCX_INGRESS: u32 = 46;
const TCX_EGRESS: u32 = 47;
const BEFORE_ALL: u32 = 1 << 3;

/// For `tc filter add`.
pub const BPF_FILTER: &str = "protocol all priority 1 handle 1 bpf bytecode '1,6 0 0 4294967295'";
/// No `bpf` filter can share its priority.
pub const U32_FILTER: &str = "protocol all priority 1 u32 match u32 0 0 classid 1:1";

#[repr(C)]
struct Load {
    kind: u32,
    count: u32,
    code: *const [u8; 8],
    license: *const libc::c_char,
}

/// Puts it ahead of all others on both hooks of a device, for as long as the links are kept.
/// `None` if the kernel has no TCX.
pub fn tcx(host: &Namespace, device: &str) -> Option<[OwnedFd; 2]> {
    let return_zero = [[0xb7, 0, 0, 0, 0, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]];
    let load =
        Load { kind: SCHED_CLS, count: 2, code: return_zero.as_ptr(), license: c"GPL".as_ptr() };
    let program = bpf(PROG_LOAD, &load).unwrap();
    host.within(|| {
        let (program, device) = (program.as_raw_fd() as u32, if_nametoindex(device).unwrap());
        let link = |hook| match bpf(LINK_CREATE, &[program, device, hook, BEFORE_ALL]) {
            Err(Errno::EINVAL) => None,
            link => Some(link.unwrap()),
        };
        Some([link(TCX_INGRESS)?, link(TCX_EGRESS)?])
    })
}

fn bpf<T>(command: u32, attributes: &T) -> nix::Result<OwnedFd> {
    // SAFETY: both commands only read their attributes, and give a new descriptor.
    unsafe {
        let result = libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>());
        Errno::result(result).map(|descriptor| OwnedFd::from_raw_fd(descriptor as i32))
    }
}
