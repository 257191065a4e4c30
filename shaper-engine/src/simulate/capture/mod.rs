//! Streams the frames of a pcap or pcapng file, which may be compressed with gzip.

mod blocks;
mod link;
mod repeats;

use std::{
    io::{self, Cursor, Read},
    ops::ControlFlow,
};

use anyhow::{Result, anyhow, bail, ensure};
use flate2::read::MultiGzDecoder;
use jiff::Timestamp;
use pcap_parser::{PcapError, create_reader};

pub use self::link::Frame;
use self::{blocks::Section, link::Link, repeats::Repeats};

/// Holds the largest frame that any capture tool writes, several times over.
const BUFFER: usize = 4 << 20;

/// What makes a replay less than true to the traffic.
#[derive(Debug, Default)]
pub struct Flaws {
    /// The file ends early, as when the capture was killed.
    pub is_cut_short: bool,
    /// Packets that were left out for their link type, and the last such type.
    pub unreadable: Option<(u64, u16)>,
    pub untimed: u64,
    /// Packets that had just been captured at another interface, or going the other way.
    pub repeated: u64,
}

pub fn read(input: impl Read + Send, mut take: impl FnMut(Frame)) -> Result<Flaws> {
    let mut is_empty = true;
    let flaws = read_until(input, |frame| {
        is_empty = false;
        take(frame);
        ControlFlow::Continue(())
    })?;
    match flaws.unreadable {
        _ if !is_empty => Ok(flaws),
        Some((_, link)) => bail!("its link type is {link}, and only {} can be read", link::KNOWN),
        None if flaws.is_cut_short => bail!("it ends before its first packet does"),
        None => bail!("it holds no packets"),
    }
}

/// The time of the first packet, which places calendar quotas, with the whole capture still to read.
pub fn peek_start(mut input: impl Read + Send) -> Result<(Timestamp, impl Read + Send)> {
    const FARTHEST_PEEK: u64 = 64 << 20;
    let (mut head, mut first) = (Vec::new(), None);
    let recorded = Recorded { input: input.by_ref().take(FARTHEST_PEEK), copy: &mut head };
    read_until(recorded, |frame| {
        first = frame.ns;
        if first.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    let start = first
        .filter(|ns| (0..1 << 63).contains(ns))
        .and_then(|ns| Timestamp::from_nanosecond(ns).ok());
    Ok((start.unwrap_or_default(), Cursor::new(head).chain(input)))
}

fn read_until(
    input: impl Read + Send,
    take: impl FnMut(Frame) -> ControlFlow<()>,
) -> Result<Flaws> {
    let mut input = UpToError { input: unpacked(input)?, error: None };
    let flaws = parse(&mut input, take);
    match input.error {
        None => flaws,
        Some(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            Ok(Flaws { is_cut_short: true, ..flaws? })
        }
        Some(error) => Err(error.into()),
    }
}

fn unpacked<'a>(mut input: impl Read + Send + 'a) -> io::Result<Box<dyn Read + Send + 'a>> {
    const GZIP: [u8; 2] = [0x1f, 0x8b];
    let mut magic = Vec::new();
    input.by_ref().take(GZIP.len() as u64).read_to_end(&mut magic)?;
    let (is_gzip, whole) = (magic == GZIP, Cursor::new(magic).chain(input));
    Ok(if is_gzip { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) })
}

fn parse(
    mut input: impl Read + Send,
    mut take: impl FnMut(Frame) -> ControlFlow<()>,
) -> Result<Flaws> {
    // The parser wants the file's whole header from its first read, which a pipe need not give.
    let mut start = Vec::new();
    input.by_ref().take(BUFFER as u64 / 4).read_to_end(&mut start)?;
    let unknown = |_| anyhow!("it is no pcap or pcapng file (unpack any compression but gzip)");
    let mut reader = create_reader(BUFFER, Cursor::new(start).chain(input)).map_err(unknown)?;
    let (mut section, mut repeats) = (Section::default(), Repeats::default());
    let mut flaws = Flaws::default();
    loop {
        ensure!(
            !section.is_too_short(reader.data()),
            "it is damaged after byte {}",
            reader.consumed()
        );
        match reader.next() {
            Ok((len, block)) => {
                if let Some(record) = section.packet(&block)? {
                    if let Some(link) = Link::of(record.link) {
                        let frame = link.frame(&record);
                        flaws.untimed += u64::from(frame.ns.is_none());
                        if link.is_cooked() || section.has_several_interfaces() {
                            flaws.repeated += u64::from(repeats.has_seen(&record, &frame));
                        }
                        if take(frame).is_break() {
                            return Ok(flaws);
                        }
                    } else {
                        let earlier = flaws.unreadable.map_or(0, |(count, _)| count);
                        flaws.unreadable = Some((earlier + 1, record.link));
                    }
                }
                reader.consume_noshift(len);
            }
            Err(PcapError::Incomplete(_)) => {
                reader.consume(0);
                reader.refill().map_err(|_| anyhow!("reading it failed"))?;
            }
            Err(PcapError::Eof) => return Ok(flaws),
            Err(PcapError::UnexpectedEof) => return Ok(Flaws { is_cut_short: true, ..flaws }),
            Err(_) => bail!("it is damaged after byte {}", reader.consumed()),
        }
    }
}

/// Ends at the first error and keeps it, since the parser would not say which it was.
struct UpToError<R> {
    input: R,
    error: Option<io::Error>,
}

impl<R: Read> Read for UpToError<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.error.is_none() {
            match self.input.read(buffer) {
                Ok(len) => return Ok(len),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => self.error = Some(error),
            }
        }
        Ok(0)
    }
}

/// Keeps a copy of what is read, since a pipe cannot be wound back.
struct Recorded<'a, R> {
    input: R,
    copy: &'a mut Vec<u8>,
}

impl<R: Read> Read for Recorded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer).inspect(|len| self.copy.extend(&buffer[..*len]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_that_is_shorter_than_its_header_is_damage() {
        const APPLES_PROCESS: u32 = 0x8000_0001;
        let section = [0x0a0d_0d0a, 28, 0x1a2b_3c4d, 1, u32::MAX, u32::MAX, 28];
        for (kind, len) in (0..12).chain([APPLES_PROCESS]).flat_map(|kind| [(kind, 4), (kind, 8)]) {
            let words = section.into_iter().chain([kind, len, 0, 0]);
            let file = Vec::from_iter(words.flat_map(u32::to_le_bytes));
            assert_eq!(
                read(&file[..], |_| {}).unwrap_err().to_string(),
                "it is damaged after byte 28"
            );
        }
    }
}
