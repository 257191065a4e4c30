//! Tun devices, whose packets the demo carries by itself.

use std::{
    fs::File,
    net::Ipv4Addr,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::Path,
};

use anyhow::{Context, Result};
use nix::{errno::Errno, libc};
use shaper_datapath::host::netlink::Netlink;

use super::testbed::bring_up;

const TUN: &str = "/dev/net/tun";

pub fn lack() -> Option<String> {
    (!Path::new(TUN).exists()).then(|| format!("this host has no {TUN}"))
}

/// The device goes when the file is closed.
pub fn open(name: &str, addresses: &[Ipv4Addr]) -> Result<File> {
    let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(TUN);
    let file = file.with_context(|| format!("cannot open {TUN}"))?;
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    let flags = (libc::IFF_TUN | libc::IFF_NO_PI) as i16;
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the request has the size and layout of an `ifreq`.
    let made = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    Errno::result(made).context("cannot make a tun device")?;
    bring_up(&Netlink::open()?, name, addresses)?;
    Ok(file)
}
