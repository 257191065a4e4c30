//! The scene with real TCP: two downloads under the same limit, of which one is clamped.

use std::{
    fmt,
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    os::fd::AsRawFd,
    time::Instant,
};

use anyhow::{Result, ensure};
use nix::{errno::Errno, libc};
use serde::Serialize;
use shaper_engine::text::{counted, gauge, scaled};

use super::{
    CHARACTERS_PER_MBIT, MOST_ROWS, ROW, ROWS_CHECKED, TOLERANCE,
    line::{DEVICE, Line},
    testbed::Testbed,
};

pub const TITLE: &str = "shaper run receiver --rate 8mbit      TCP from 20 ms away is slowed by its window, not by drops";
/// The first download is there to compare.
const RULES: &str = "[[rule]]\nname = 'policed'\nsport = 5001\nrate = '8mbit'\nclamp_window = false
                     [[rule]]\nname = 'clamped'\nrate = '8mbit'";
const PORTS: [u16; 2] = [5001, 5002];
const NAMES: [&str; 2] = ["policed", "clamped"];
const LIMIT_MBIT: f64 = 8.0;
const FEWEST_ROWS: usize = 6;

/// What the clamped download has done.
#[derive(Serialize)]
pub struct Outcome {
    pub bytes: u64,
    /// In segments.
    pub resent: u64,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.resent {
            0 => f.write_str("The clamped download resent nothing."),
            // A machine that stalls makes TCP take a late segment for a lost one.
            late => write!(
                f,
                "The clamped download lost nothing, and resent {}.",
                counted(late, "late segment")
            ),
        }
    }
}

struct Download {
    sender: TcpStream,
    receiver: TcpStream,
    /// When each row has ended, and the bytes that had arrived by then.
    marks: Vec<(Instant, u64)>,
    bytes: u64,
}

pub fn play(testbed: &mut Testbed, tell: &impl Fn(String) -> Result<()>) -> Result<Outcome> {
    let mut line = Line::new(&PORTS)?;
    testbed.datapath.wiring.rescan()?;
    let view = testbed.enforce(&format!("[[interface]]\nname = '{DEVICE}'\n{RULES}"))?;
    let mut downloads = Vec::from_iter(line.connect()?.into_iter().map(Download::new));
    for row in 1..=MOST_ROWS as usize {
        let end = Instant::now() + ROW;
        while Instant::now() < end {
            line.carry()?;
            downloads.iter_mut().try_for_each(Download::exchange)?;
        }
        let bars = downloads.iter_mut().zip(NAMES).map(|(it, name)| it.end_row(name));
        tell(format!("  {}", bars.collect::<Result<Vec<_>>>()?.join("  ").trim_end()))?;
        // A busy machine may take some more rows.
        if row >= FEWEST_ROWS && downloads[1].is_at_the_limit() {
            break;
        }
    }
    let clamped = &downloads[1];
    let got = scaled(clamped.mbit(ROWS_CHECKED) * 1e6, "bit/s");
    ensure!(clamped.is_at_the_limit(), "the demo failed: the download got {got}");
    let rule = view.compiled_entries().nth(1).expect("the policy has two rules");
    let dropped = view.total_counts(rule).dropped().packets;
    ensure!(dropped == 0, "the demo failed: the download lost {}", counted(dropped, "packet"));
    Ok(Outcome { bytes: clamped.bytes, resent: clamped.resent()? })
}

impl Download {
    fn new((sender, receiver): (TcpStream, TcpStream)) -> Self {
        Self { sender, receiver, marks: vec![(Instant::now(), 0)], bytes: 0 }
    }

    /// Fills the sender's buffer, and empties the receiver's.
    fn exchange(&mut self) -> Result<()> {
        let mut buffer = [0; 1 << 16];
        until_blocked(|| self.sender.write(&buffer))?;
        self.bytes += until_blocked(|| self.receiver.read(&mut buffer))?;
        Ok(())
    }

    fn end_row(&mut self, name: &str) -> Result<String> {
        self.marks.push((Instant::now(), self.bytes));
        let (mbit, resent) = (self.mbit(1), self.resent()?);
        let bar = gauge((mbit / LIMIT_MBIT).min(1.0), (LIMIT_MBIT * CHARACTERS_PER_MBIT) as usize);
        Ok(format!("{name} {bar} {mbit:4.1} Mbit/s, {resent:4} resent"))
    }

    /// Over the last so many rows.
    fn mbit(&self, rows: usize) -> f64 {
        let last = self.marks.len() - 1;
        let ((then, before), (now, after)) = (self.marks[last - rows], self.marks[last]);
        (after - before) as f64 * 8.0 / 1e6 / (now - then).as_secs_f64()
    }

    fn is_at_the_limit(&self) -> bool {
        (self.mbit(ROWS_CHECKED) - LIMIT_MBIT).abs() <= TOLERANCE * LIMIT_MBIT
    }

    fn resent(&self) -> Result<u64> {
        let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: a `tcp_info` has only numbers, and the kernel writes at most `len` bytes of it.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (socket, to) = (self.sender.as_raw_fd(), (&raw mut info).cast());
            Errno::result(libc::getsockopt(socket, libc::SOL_TCP, libc::TCP_INFO, to, &mut len))?;
            info
        };
        Ok(info.tcpi_total_retrans.into())
    }
}

/// Gives the bytes that were moved.
fn until_blocked(mut transfer: impl FnMut() -> std::io::Result<usize>) -> Result<u64> {
    let mut bytes = 0;
    loop {
        match transfer() {
            Ok(0) => return Ok(bytes),
            Ok(len) => bytes += len as u64,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(bytes),
            Err(error) => return Err(error.into()),
        }
    }
}
