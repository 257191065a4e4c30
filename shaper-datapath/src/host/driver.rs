//! Asks a device's driver through the ethtool ioctl. The `ethtool` crate can neither name a driver
//! nor set offloads, and the kernel's netlink call would skip a request that changes nothing.

use std::{
    ffi::CStr,
    io,
    os::{fd::AsRawFd, unix::net::UnixDatagram},
};

use bytemuck::Zeroable;
use nix::{errno::Errno, libc, net::if_::if_indextoname};

const ETHTOOL_GDRVINFO: u32 = 0x03;
const ETHTOOL_SGRO: u32 = 0x2c;
const ETHTOOL_GFEATURES: u32 = 0x3a;
const ETHTOOL_SFEATURES: u32 = 0x3b;

/// A bit for each offload, as this kernel numbers them.
pub type Offloads = u64;

#[derive(Zeroable)]
#[repr(C)]
struct Description {
    command: u32,
    driver: [u8; 32],
    versions: [u8; 64],
    bus_address: [u8; 32],
    rest: [u8; 64],
}

#[repr(C)]
struct Features<Block> {
    command: u32,
    block_count: u32,
    /// For the lower 32 offloads, and for the upper.
    blocks: [Block; 2],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct State {
    available: u32,
    requested: u32,
    active: u32,
    never_changed: u32,
}

#[repr(C)]
struct Change {
    valid: u32,
    requested: u32,
}

pub fn name(device: u32) -> io::Result<String> {
    Ok(text(&describe(device)?.driver))
}

pub fn bus_address(device: u32) -> io::Result<String> {
    Ok(text(&describe(device)?.bus_address))
}

fn describe(device: u32) -> io::Result<Description> {
    let mut request = Description { command: ETHTOOL_GDRVINFO, ..Zeroable::zeroed() };
    // SAFETY: it has the length of `ethtool_drvinfo`.
    unsafe { ask(device, &mut request) }.map(|()| request)
}

fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into()
}

pub fn requested_offloads(device: u32) -> io::Result<Offloads> {
    let blocks = [State::default(); 2];
    let mut request = Features { command: ETHTOOL_GFEATURES, block_count: 2, blocks };
    // SAFETY: this is `ethtool_gfeatures`, with as many blocks as it says.
    unsafe { ask(device, &mut request) }?;
    let [low, high] = request.blocks.map(|it| u64::from(it.requested & it.available));
    Ok(high << 32 | low)
}

/// Asks for these too. The driver then turns on all that is asked of it and that it can do now.
pub fn request_offloads(device: u32, more: Offloads) -> io::Result<()> {
    let blocks = [more as u32, (more >> 32) as u32].map(|it| Change { valid: it, requested: it });
    // SAFETY: this is `ethtool_sfeatures`, with as many blocks as it says.
    unsafe { ask(device, &mut Features { command: ETHTOOL_SFEATURES, block_count: 2, blocks }) }
}

pub fn turn_gro_on(device: u32) -> io::Result<()> {
    // SAFETY: this is `ethtool_value`.
    unsafe { ask(device, &mut [ETHTOOL_SGRO, 1]) }
}

/// # Safety
/// `request` must start with a command, and be all that the kernel reads and writes for it.
unsafe fn ask<T>(device: u32, request: &mut T) -> io::Result<()> {
    let mut ifr_name = [0; libc::IFNAMSIZ];
    for (to, from) in ifr_name.iter_mut().zip(if_indextoname(device)?.as_bytes()) {
        *to = *from as libc::c_char;
    }
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_data: (&raw mut *request).cast() };
    let mut interface = libc::ifreq { ifr_name, ifr_ifru };
    let socket = UnixDatagram::unbound()?;
    // SAFETY: the caller vouches for the request.
    Errno::result(unsafe {
        libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut interface)
    })?;
    Ok(())
}
