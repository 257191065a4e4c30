//! BPF links to XDP and TCX hooks.
//!
//! aya finds a TCX hook by the device's name, which can change meanwhile and need not be UTF-8. It
//! also closes a link whose update fails, and that would lift the limit.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use nix::libc;
use shaper_engine::report::attachment::Point;

use super::site::Site;
use crate::bpf::sys::bpf;

const BPF_OBJ_PIN: u32 = 6;
const BPF_OBJ_GET: u32 = 7;
const BPF_PROG_QUERY: u32 = 16;
const BPF_LINK_CREATE: u32 = 28;
const BPF_LINK_UPDATE: u32 = 29;

const BPF_XDP: u32 = 37;
const BPF_TCX_INGRESS: u32 = 46;
const BPF_TCX_EGRESS: u32 = 47;

const XDP_FLAGS_SKB_MODE: u32 = 1 << 1;
const XDP_FLAGS_DRV_MODE: u32 = 1 << 2;
const BPF_F_BEFORE: u32 = 1 << 3;

/// It stays on its hook for as long as it is held or pinned.
pub struct Link(OwnedFd);

/// The attributes of the commands on pins.
#[repr(C)]
struct Pin {
    path: u64,
    object: u32,
    flags: u32,
}

/// The attributes of `BPF_LINK_CREATE`.
#[repr(C)]
struct Create {
    program: RawFd,
    device: u32,
    attach_type: u32,
    flags: u32,
}

/// The attributes of `BPF_LINK_UPDATE`.
#[repr(C)]
struct Update {
    link: RawFd,
    program: RawFd,
}

/// The attributes of `BPF_PROG_QUERY`. The kernel writes to all 64 bytes, however few it is given.
#[derive(Default)]
#[repr(C)]
struct Query {
    device: u32,
    attach_type: u32,
    flags_and_ids: [u64; 2],
    count: u32,
    rest: [u32; 9],
}

impl Link {
    /// At TCX, the program goes ahead of all others.
    pub fn create(program: BorrowedFd, (device, point): Site) -> io::Result<Self> {
        let flags = match point {
            Point::Xdp => XDP_FLAGS_DRV_MODE,
            Point::XdpGeneric => XDP_FLAGS_SKB_MODE,
            Point::TcIngress | Point::TcEgress | Point::Divert => BPF_F_BEFORE,
        };
        let mut attributes =
            Create { program: program.as_raw_fd(), device, attach_type: attach_type(point), flags };
        // SAFETY: there is no pointer among these, and the result is a new descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(bpf(BPF_LINK_CREATE, &mut attributes)?) }))
    }

    pub fn from_pin(path: &Path) -> io::Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        let mut attributes = Pin { path: path.as_ptr() as u64, object: 0, flags: 0 };
        // SAFETY: the path outlives the call, and the result is a new descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(bpf(BPF_OBJ_GET, &mut attributes)?) }))
    }

    pub fn pin(&self, path: &Path) -> io::Result<()> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        let object = self.0.as_raw_fd() as u32;
        // SAFETY: the path outlives the call.
        unsafe { bpf(BPF_OBJ_PIN, &mut Pin { path: path.as_ptr() as u64, object, flags: 0 }) }
            .map(drop)
    }

    /// Swaps the program in one step. `false` if the link has lost its device.
    pub fn update(&self, program: BorrowedFd) -> io::Result<bool> {
        let mut attributes = Update { link: self.0.as_raw_fd(), program: program.as_raw_fd() };
        // SAFETY: there is no pointer among these.
        match unsafe { bpf(BPF_LINK_UPDATE, &mut attributes) } {
            Err(error) if error.raw_os_error() == Some(libc::ENOLINK) => Ok(false),
            updated => updated.map(|_| true),
        }
    }
}

/// Whether the kernel has TCX hooks. Only a caller with `CAP_NET_ADMIN` gets a true answer.
pub fn has_tcx() -> bool {
    // Every network namespace has this device.
    const LOOPBACK: u32 = 1;
    is_occupied((LOOPBACK, Point::TcIngress)).is_ok()
}

/// Whether any program is on a TCX hook.
pub fn is_occupied((device, point): Site) -> io::Result<bool> {
    let mut query = Query { device, attach_type: attach_type(point), ..Query::default() };
    // SAFETY: the pointers among these are null, which asks for the count alone.
    unsafe { bpf(BPF_PROG_QUERY, &mut query) }?;
    Ok(query.count > 0)
}

fn attach_type(point: Point) -> u32 {
    match point {
        Point::Xdp | Point::XdpGeneric => BPF_XDP,
        Point::TcIngress | Point::Divert => BPF_TCX_INGRESS,
        Point::TcEgress => BPF_TCX_EGRESS,
    }
}
