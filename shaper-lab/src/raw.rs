//! Ways into the network stack that only system calls offer.

use std::{
    fs::File,
    net::UdpSocket,
    os::fd::{AsRawFd, RawFd},
    ptr,
};

use nix::libc;

use crate::net::Namespace;

/// What is written to it starts with a virtio header.
pub fn open_tap(host: &Namespace, name: &str) -> File {
    open(host, name, libc::IFF_TAP | libc::IFF_VNET_HDR)
}

pub fn open_tun(host: &Namespace, name: &str) -> File {
    open(host, name, libc::IFF_TUN)
}

fn open(host: &Namespace, name: &str, flags: i32) -> File {
    let file = host.within(|| File::options().read(true).write(true).open("/dev/net/tun").unwrap());
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2]
        .copy_from_slice(&((flags | libc::IFF_NO_PI) as i16).to_ne_bytes());
    // SAFETY: the request has the size and layout of an `ifreq`.
    assert_eq!(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) }, 0);
    host.ip(&format!("link set {name} addrgenmode none; link set {name} up"));
    file
}

/// Turns a device's checksum offload off, and with it that of segmentation, as `ethtool -K` does.
pub fn compute_checksums(host: &Namespace, device: &str) {
    const ETHTOOL_STXCSUM: u32 = 0x17;
    let socket = host.within(|| UdpSocket::bind("0.0.0.0:0").unwrap());
    let mut setting = [ETHTOOL_STXCSUM, 0];
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..device.len()].copy_from_slice(device.as_bytes());
    request[libc::IFNAMSIZ..][..size_of::<usize>()]
        .copy_from_slice(&setting.as_mut_ptr().expose_provenance().to_ne_bytes());
    // SAFETY: the request is an `ifreq` that points to an `ethtool_value`.
    let result = unsafe {
        libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as libc::Ioctl, request.as_mut_ptr())
    };
    assert_eq!(result, 0);
}

/// Sends a frame through a packet socket's transmit ring, which leaves all but its link header in
/// a page of its own.
pub fn send_through_ring(socket: RawFd, frame: &[u8]) {
    const PAGE: usize = 4096;
    const DATA_OFFSET: usize =
        size_of::<libc::tpacket_hdr>().next_multiple_of(libc::TPACKET_ALIGNMENT);
    assert!(DATA_OFFSET + frame.len() <= PAGE);
    let ring = libc::tpacket_req {
        tp_block_size: PAGE as u32,
        tp_block_nr: 1,
        tp_frame_size: PAGE as u32,
        tp_frame_nr: 1,
    };
    // SAFETY: the ring is one page with one slot, and header and frame lie inside it.
    unsafe {
        let len = size_of_val(&ring) as u32;
        assert_eq!(
            libc::setsockopt(
                socket,
                libc::SOL_PACKET,
                libc::PACKET_TX_RING,
                (&raw const ring).cast(),
                len
            ),
            0
        );
        let slot = libc::mmap(
            ptr::null_mut(),
            PAGE,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED,
            socket,
            0,
        );
        assert_ne!(slot, libc::MAP_FAILED);
        ptr::copy_nonoverlapping(frame.as_ptr(), slot.cast::<u8>().add(DATA_OFFSET), frame.len());
        let header = &mut *slot.cast::<libc::tpacket_hdr>();
        (header.tp_len, header.tp_status) =
            (frame.len() as u32, libc::TP_STATUS_SEND_REQUEST.into());
        libc::send(socket, ptr::null(), 0, libc::MSG_DONTWAIT);
        libc::munmap(slot, PAGE);
    }
}
