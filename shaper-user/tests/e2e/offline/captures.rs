//! Captures as other tools write them.

use std::{io::Write, process::Output};

use flate2::{Compression, write::GzEncoder};
use serde_json::{Value as Json, json};
use shaper_lab::{
    capture::{self, ETHERNET, PacketBlock, Pcapng},
    frame::Frame,
    net::stdout_of,
    shaper::expect_failure,
};

use super::{file, run};

const FLAGS: &str = "--dport 5000 --per all --rate 5pps --capacity 4";
const WIRELESS: u32 = 105;

fn attempt(capture: &[u8], flags: &str) -> Output {
    let file = file(capture);
    run(&format!("--json simulate {} {flags}", file.path().display()))
}

/// The report, and the warnings.
#[track_caller]
fn simulate(capture: &[u8], flags: &str) -> (Json, String) {
    let output = attempt(capture, flags);
    let warnings = String::from_utf8_lossy(&output.stderr).into_owned();
    (serde_json::from_str(&stdout_of(output)).unwrap(), warnings)
}

/// Forty in two seconds, IPv4 and IPv6 in turn.
fn frames(wrap: impl Fn(Vec<u8>) -> Vec<u8>) -> Vec<(u64, Vec<u8>)> {
    let frame = |n: u64| [Frame::default(), Frame::v6()][n as usize % 2].bytes();
    Vec::from_iter((0..40).map(|n| (n * 50_000_000, wrap(frame(n)))))
}

fn plain() -> Vec<(u64, Vec<u8>)> {
    frames(|frame| frame)
}

/// With `header`, for IPv4 or for IPv6, in place of Ethernet's.
fn behind(link: u32, header: [&[u8]; 2]) -> Vec<u8> {
    let wrap = |frame: Vec<u8>| [header[usize::from(frame[12] != 8)], &frame[14..]].concat();
    capture::pcap(link, 999, frames(wrap))
}

fn cooked(direction: u8, frame: &[u8]) -> Vec<u8> {
    [&[0, direction, 0, 1, 0, 6], &[0; 8][..], &frame[12..]].concat()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_kind_of_capture_gives_the_same_verdicts() {
    let cooked2 = |frame: Vec<u8>| {
        [&frame[12..14], &[0, 0, 0, 0, 0, 2, 0, 1, 0, 6], &[0; 8], &frame[14..]].concat()
    };
    let pcap = capture::pcap(ETHERNET, 62, plain());
    let pflog = [&[61][..], &[0; 59], &[1, 0, 0, 0]].concat();
    let cases = [
        (gzip(&pcap), 100),
        ([gzip(&pcap[..99]), gzip(&pcap[99..])].concat(), 100),
        (pcap, 100),
        (capture::pcap(113, 999, frames(|frame| cooked(0, &frame))), 100),
        (capture::pcapng(276, false, frames(cooked2)), 100),
        (behind(101, [&[]; 2]), 86),
        (behind(0, [&[2, 0, 0, 0], &[30, 0, 0, 0]]), 86),
        (behind(108, [&[0, 0, 0, 2], &[0, 0, 0, 24]]), 86),
        (behind(9, [&[0x21], &[0, 0x57]]), 86),
        (behind(50, [&[0xff, 3, 0, 0x21], &[0xff, 3, 0, 0x57]]), 86),
        (behind(51, [&[0x11, 0, 0, 1, 0, 88, 0, 0x21], &[0x11, 0, 0, 1, 0, 88, 0, 0x57]]), 94),
        (behind(104, [&[0x0f, 0, 8, 0], &[0x0f, 0, 0x86, 0xdd]]), 86),
        (behind(239, [&[2, 0, 0, 0, 5, 0, 10, 0, 0, 0, 0, 0, 90, 0, 9, 0]; 2]), 86),
        (behind(239, [&[2, 0, 0, 0, 0, 5, 0, 10, 0, 0, 0, 0, 0, 90, 0, 9]; 2]), 86),
        (behind(117, [&pflog; 2]), 86),
    ];
    for (case, (capture, bytes)) in cases.into_iter().enumerate() {
        let (report, warnings) = simulate(&capture, FLAGS);
        let passed = json!({"packets": 14, "bytes": 14 * bytes});
        assert_eq!((&report["rules"][0]["passed"], &*warnings), (&passed, ""), "case {case}");
    }
}

#[test]
fn every_kind_of_packet_block_is_read_in_both_byte_orders() {
    for big_endian in [false, true] {
        let style = Pcapng { link: ETHERNET, big_endian, ..Pcapng::default() };
        for block in [PacketBlock::Enhanced, PacketBlock::Obsolete] {
            let (report, _) = simulate(&Pcapng { block, ..style }.section(plain()), FLAGS);
            assert_eq!(report["rules"][0]["passed"], json!({"packets": 14, "bytes": 1400}));
            let outbound = Pcapng { block, outbound: true, ..style }.section(plain());
            assert_eq!(simulate(&outbound, FLAGS).0["unmatched"]["packets"], 40);
        }
        let simple = Pcapng { block: PacketBlock::Simple, ..style }.section(plain());
        let (report, warnings) = simulate(&simple, FLAGS);
        assert_eq!(report["rules"][0]["passed"]["packets"], 4);
        assert!(warnings.contains("no times for 40 frames"), "{warnings}");

        // Midnight falls halfway, and renews the quota.
        let late = Pcapng { offset_seconds: 1_767_225_599, ..style }.section(plain());
        let (report, _) = simulate(&late, "--per all --quota 500B/day");
        assert_eq!(report["rules"][0]["passed"]["packets"], 10);
    }
}

#[test]
fn flags_say_which_way_packets_go() {
    let capture = capture::pcap(ETHERNET, 999, plain());
    for (flags, unmatched) in [("--local 192.0.2.0/31", 20), ("--interface eth0", 0)] {
        let (report, _) = simulate(&capture, &format!("{FLAGS} {flags}"));
        assert_eq!(report["unmatched"]["packets"], unmatched);
    }
}

#[test]
fn a_flawed_capture_is_read_with_a_warning() {
    let whole = capture::pcapng(ETHERNET, false, plain());
    let packed = gzip(&whole);
    let forwarded = plain().into_iter().flat_map(|(ns, frame)| {
        let mut routed = frame.clone();
        routed[if frame[12] == 8 { 22 } else { 21 }] -= 1;
        routed[29] ^= 1;
        [(ns, cooked(0, &frame)), (ns, cooked(4, &routed))]
    });
    for (capture, packets, warning) in [
        (&whole[..whole.len() - 9], 39, "ends in the middle"),
        (&packed[..packed.len() - 30], 39, "ends in the middle"),
        (&[capture::pcapng(WIRELESS, false, plain()), whole.clone()].concat(), 40, "out 40 frames"),
        (&capture::pcap(113, 999, forwarded), 80, "40 frames twice"),
    ] {
        let (report, warnings) = simulate(capture, FLAGS);
        assert_eq!(report["packets"], packets);
        assert!(warnings.contains(warning), "{warnings}");
    }
}

#[test]
fn a_capture_with_no_packet_to_read_is_an_error() {
    let whole = capture::pcap(ETHERNET, 999, plain());
    let mut damaged = gzip(&whole);
    damaged[100] ^= 1;
    for (capture, error) in [
        (&b"name,addresses\n"[..], "no pcap"),
        (&capture::pcap(WIRELESS, 999, plain()), "link type is 105"),
        (&capture::pcapng(ETHERNET, false, []), "no packets"),
        (&whole[..50], "ends before its first packet"),
        (&damaged, "checksum"),
    ] {
        expect_failure(&attempt(capture, FLAGS), 1, &[error]);
    }
}
