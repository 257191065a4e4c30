//! BPF links to XDP and TCX hooks.
//!
//! aya finds a TCX hook by the device's name, which can change meanwhile and need not be UTF-8. It
//! also closes a link whose update fails, and that would lift the limit.

use std::{
    ffi::{CStr, CString},
    io,
    os::{
        fd::{BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::generated::{
    BPF_F_BEFORE, XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE, bpf_attach_type, bpf_cmd, bpf_link_info,
    bpf_prog_info,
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

    pub fn program_id(&self) -> io::Result<u32> {
        // SAFETY: this is what the kernel tells of a link.
        unsafe { info::<bpf_link_info>(&self.0) }.map(|info| info.prog_id)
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
    tcx_programs((LOOPBACK, Point::TcIngress)).is_ok()
}

/// The ids of the programs on a TCX hook, in the order in which they run.
pub fn tcx_programs((device, point): Site) -> io::Result<Vec<u32>> {
    const ROOM_ON_A_HOOK: usize = 64;
    let (mut ids, mut it) = ([0u32; ROOM_ON_A_HOOK], attributes());
    it.query.__bindgen_anon_1.target_ifindex = device;
    it.query.attach_type = attach_type(point);
    it.query.prog_ids = ids.as_mut_ptr() as u64;
    it.query.__bindgen_anon_2.count = ids.len() as u32;
    // SAFETY: `ids` has room for `count` of them, and the kernel writes back how many there are.
    let count = unsafe {
        bpf(bpf_cmd::BPF_PROG_QUERY, &mut it)?;
        it.query.__bindgen_anon_2.count
    };
    Ok(ids.into_iter().take(count as usize).collect())
}

/// Only a caller with `CAP_SYS_ADMIN` gets it.
pub fn program_name(id: u32) -> io::Result<String> {
    let mut it = attributes();
    it.__bindgen_anon_6.__bindgen_anon_1.prog_id = id;
    // SAFETY: the only attribute is the id, and the result is a new descriptor.
    let program = unsafe { OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_PROG_GET_FD_BY_ID, &mut it)?) };
    // SAFETY: this is what the kernel tells of a program.
    let info: bpf_prog_info = unsafe { info(&program) }?;
    let name = CStr::from_bytes_until_nul(bytemuck::cast_slice(&info.name));
    Ok(name.unwrap_or_default().to_string_lossy().into())
}

/// # Safety
/// `Info` must be the kernel's description of this kind of object.
unsafe fn info<Info>(object: &OwnedFd) -> io::Result<Info> {
    // SAFETY: each description is made of plain numbers.
    let (mut info, mut it) = (unsafe { std::mem::zeroed::<Info>() }, attributes());
    it.info.bpf_fd = number_of(object);
    (it.info.info, it.info.info_len) = ((&raw mut info) as u64, size_of::<Info>() as u32);
    // SAFETY: `info` has the length that is given, and the pointers in it are null.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut it) }?;
    Ok(info)
}

fn attach_type(point: Point) -> u32 {
    match point {
        Point::Xdp | Point::XdpGeneric => bpf_attach_type::BPF_XDP as u32,
        Point::TcIngress | Point::Divert => bpf_attach_type::BPF_TCX_INGRESS as u32,
        Point::TcEgress => bpf_attach_type::BPF_TCX_EGRESS as u32,
    }
}
