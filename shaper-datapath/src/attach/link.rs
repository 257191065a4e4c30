//! BPF links to XDP and TCX hooks.
//!
//! aya finds a TCX hook by the device's name, which can change meanwhile and need not be UTF-8. It
//! also closes a link whose update fails, and that would lift the limit.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::generated::{
    BPF_F_BEFORE, XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE, bpf_attach_type, bpf_cmd,
};
use nix::libc;
use shaper_engine::report::attachment::Point;

use super::site::Site;
use crate::bpf::sys::{attributes, bpf, number_of};

/// It stays on its hook for as long as it is held or pinned.
pub struct Link(OwnedFd);

impl Link {
    /// At TCX, the program goes ahead of all others.
    pub fn create(program: BorrowedFd, (device, point): Site) -> io::Result<Self> {
        let mut it = attributes();
        it.link_create.__bindgen_anon_1.prog_fd = number_of(program);
        it.link_create.__bindgen_anon_2.target_ifindex = device;
        it.link_create.attach_type = attach_type(point);
        it.link_create.flags = match point {
            Point::Xdp => XDP_FLAGS_DRV_MODE,
            Point::XdpGeneric => XDP_FLAGS_SKB_MODE,
            Point::TcIngress | Point::TcEgress | Point::Divert => BPF_F_BEFORE,
        };
        // SAFETY: there is no pointer among these, and the result is a new descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_LINK_CREATE, &mut it)?) }))
    }

    pub fn from_pin(path: &Path) -> io::Result<Self> {
        let link = at_path(bpf_cmd::BPF_OBJ_GET, path, 0)?;
        // SAFETY: it is a new descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(link) }))
    }

    pub fn pin(&self, path: &Path) -> io::Result<()> {
        at_path(bpf_cmd::BPF_OBJ_PIN, path, number_of(&self.0)).map(drop)
    }

    /// Swaps the program in one step. `false` if the link has lost its device.
    pub fn update(&self, program: BorrowedFd) -> io::Result<bool> {
        let mut it = attributes();
        it.link_update.link_fd = number_of(&self.0);
        it.link_update.__bindgen_anon_1.new_prog_fd = number_of(program);
        // SAFETY: there is no pointer among these.
        match unsafe { bpf(bpf_cmd::BPF_LINK_UPDATE, &mut it) } {
            Err(error) if error.raw_os_error() == Some(libc::ENOLINK) => Ok(false),
            updated => updated.map(|_| true),
        }
    }

    /// Takes it off its hook now. Removing its pin does so only some time later.
    pub fn detach(self) -> io::Result<()> {
        let mut it = attributes();
        it.link_detach.link_fd = number_of(&self.0);
        // SAFETY: the only attribute is the link.
        unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut it) }.map(drop)
    }
}

fn at_path(command: bpf_cmd, path: &Path, object: u32) -> io::Result<i32> {
    let (path, mut it) = (CString::new(path.as_os_str().as_bytes())?, attributes());
    (it.__bindgen_anon_4.pathname, it.__bindgen_anon_4.bpf_fd) = (path.as_ptr() as u64, object);
    // SAFETY: the path outlives the call.
    unsafe { bpf(command, &mut it) }
}

/// Whether the kernel has TCX hooks. Only a caller with `CAP_NET_ADMIN` gets a true answer.
pub fn has_tcx() -> bool {
    // Every network namespace has this device.
    const LOOPBACK: u32 = 1;
    is_occupied((LOOPBACK, Point::TcIngress)).is_ok()
}

/// Whether any program is on a TCX hook.
pub fn is_occupied((device, point): Site) -> io::Result<bool> {
    let mut it = attributes();
    it.query.__bindgen_anon_1.target_ifindex = device;
    it.query.attach_type = attach_type(point);
    // SAFETY: the pointers among these are null, which asks for the count alone.
    unsafe { bpf(bpf_cmd::BPF_PROG_QUERY, &mut it).map(|_| it.query.__bindgen_anon_2.count > 0) }
}

fn attach_type(point: Point) -> u32 {
    match point {
        Point::Xdp | Point::XdpGeneric => bpf_attach_type::BPF_XDP as u32,
        Point::TcIngress | Point::Divert => bpf_attach_type::BPF_TCX_INGRESS as u32,
        Point::TcEgress => bpf_attach_type::BPF_TCX_EGRESS as u32,
    }
}
