//! A flood of forged DNS answers, now and then.

use std::{net::UdpSocket, ops::Range, thread::sleep, time::Duration};

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};

use super::{PORTAL, SERVER};
use crate::cli::demo::testbed;

const FIRST_AFTER: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_secs(150);
const TICK: Duration = Duration::from_millis(10);
const TICKS: u32 = 1500;
const PACKETS_A_TICK: u32 = 50;
/// These lie in 198.19.0.0/16, apart from the server and the portal.
const FORGED: Range<u64> = 65_536..130_000;

pub fn socket() -> Result<UdpSocket> {
    let socket = UdpSocket::bind((SERVER, 53))?;
    socket.connect((PORTAL, 4433))?;
    setsockopt(&socket, sockopt::IpTransparent, &true)?;
    Ok(socket)
}

/// For as long as the process lives.
pub fn now_and_then(socket: &UdpSocket) -> Result<()> {
    sleep(FIRST_AFTER);
    loop {
        for _ in 0..TICKS {
            for _ in 0..PACKETS_A_TICK {
                testbed::send(socket, &[0; 470], Some(fastrand::u64(FORGED)))?;
            }
            sleep(TICK);
        }
        sleep(PAUSE);
    }
}
