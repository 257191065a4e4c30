//! The table of connections, and what clamping does to single segments.

use shaper_common::abi::counters::Counter;
use shaper_lab::frame::{Frame, Segment, checksum};

use super::{
    rig::{Engine, Rig, SECOND},
    senders::MS,
};

on_every_engine!(kernel, bypass:
    a_window_is_lowered_at_the_scale_of_the_handshake,
    a_window_is_never_raised_and_never_closed,
    a_window_has_room_for_the_segments_that_are_sent,
    an_acknowledgement_may_cross_two_hooks,
    no_scale_is_guessed,
    signed_segments_are_left_alone,
    nothing_is_edited_unless_a_rule_clamps,
    a_stray_syn_changes_nothing_and_an_answered_one_starts_afresh,
    a_flood_of_syns_takes_no_slot_from_a_connection,
    a_small_bucket_holds_back_single_acknowledgements,
);
on_both_hooks!(changes: clamping_ends_and_resumes_with_its_rule);

const RULE: &str = "per = 'all'; rate = '10mbit'";
const MSS: u32 = 1448;
/// Ten segments of 1,460 bytes.
const FIRST_WINDOW: u32 = 14_600;
const CHECKSUM: usize = 16;

/// A download through the rig's ingress, with the client on the side of its egress.
pub struct Download {
    frame: Frame,
    next: u32,
}

impl Download {
    fn open(rig: &mut Rig, frame: Frame, clients: Vec<u8>, servers: Vec<u8>) -> Self {
        let download = Self { frame, next: 7_000_000 };
        download.syn(rig, clients);
        download.syn_ack(rig, servers);
        download
    }

    fn usual(rig: &mut Rig, frame: Frame, scale: u8) -> Self {
        Self::open(rig, frame, Segment::offer(scale), Segment::offer(2))
    }

    fn syn(&self, rig: &mut Rig, options: Vec<u8>) {
        let syn = Segment { flags: Segment::SYN, window: 64_000, options, ..Segment::default() };
        assert_eq!(self.answer(rig, &syn), Some(64_000));
    }

    fn syn_ack(&self, rig: &mut Rig, options: Vec<u8>) {
        let flags = Segment::SYN | Segment::ACK;
        let (sequence, window) = (self.next - 1, 64_000);
        rig.ns += 20 * MS;
        rig.egress = false;
        let answer = Segment { sequence, acknowledged: 1, flags, window, options, payload: 0 };
        assert!(rig.passes(&self.frame.carrying(&answer)));
    }

    fn data(&mut self, rig: &mut Rig, segments: u32) {
        for _ in 0..segments {
            let (sequence, payload) = (self.next, MSS as usize);
            let data = Segment {
                sequence,
                acknowledged: 1,
                flags: Segment::ACK,
                window: 99,
                payload,
                options: Segment::TIMESTAMPS.into(),
            };
            rig.egress = false;
            rig.ns += MS;
            assert!(rig.passes(&self.frame.carrying(&data)));
            assert_eq!(self.frame.window_in(&rig.sent), 99);
            self.next += MSS;
        }
    }

    fn bare_ack(&self, window: u16) -> Segment {
        Segment {
            sequence: 1,
            acknowledged: self.next,
            flags: Segment::ACK,
            window,
            ..Segment::default()
        }
    }

    fn ack(&self, rig: &mut Rig, window: u16) -> u16 {
        self.answer(rig, &self.bare_ack(window)).unwrap()
    }

    /// Gives the window that the segment goes on with, having checked that all else is as it should be.
    fn answer(&self, rig: &mut Rig, segment: &Segment) -> Option<u16> {
        let back = self.frame.reversed();
        rig.egress = true;
        let window = rig.passes(&back.carrying(segment)).then(|| back.window_in(&rig.sent))?;
        assert_eq!(rig.sent, back.carrying(&Segment { window, ..segment.clone() }));
        Some(window)
    }
}

fn count(rig: &Rig, counter: Counter) -> u64 {
    let counters = rig.counters("a");
    if counter == Counter::CLAMPED { counters.clamped.packets } else { counters.unclamped.packets }
}

fn a_window_is_lowered_at_the_scale_of_the_handshake(engine: Engine) {
    let frames = [
        Frame::default(),
        Frame::v6(),
        Frame { tags: vec![7], options: 1, ..Frame::default() }.to_port(1),
        Frame { options: 2, pppoe: true, ..Frame::v6() }.to_port(1),
    ];
    for (frame, scale) in frames.into_iter().zip([0, 7, 10, 3]) {
        let rig = &mut Rig::rule(engine, RULE);
        let mut download = Download::usual(rig, frame, scale);
        assert_eq!(u32::from(download.ack(rig, 60_000)), FIRST_WINDOW >> scale);
        download.data(rig, 2);
        assert_eq!((count(rig, Counter::CLAMPED), count(rig, Counter::UNCLAMPED)), (2, 0));
    }
    // A scale holds only if both ends have one.
    let rig = &mut Rig::rule(engine, RULE);
    let download = Download::open(rig, Frame::default(), Segment::offer(7), vec![2, 4, 5, 180]);
    assert_eq!(u32::from(download.ack(rig, 60_000)), FIRST_WINDOW);
}

fn a_window_is_never_raised_and_never_closed(engine: Engine) {
    for scale in [0, 7, 10, 14] {
        let rig = &mut Rig::rule(engine, "per = 'all'; rate = '1mbit'");
        let mut download = Download::usual(rig, Frame::default(), scale);
        assert_eq!([0, 1].map(|window| download.ack(rig, window)), [0, 1]);
        download.ack(rig, 60_000);
        // Enough to fill the bucket, so that the sender has to pause.
        download.data(rig, 10);
        download.ack(rig, 60_000);
        for _ in 0..5 {
            download.data(rig, 2);
            download.ack(rig, 60_000);
        }
        download.data(rig, 1);
        let window = u32::from(download.ack(rig, 60_000)) << scale;
        assert!((1..MSS.max((1 << scale) + 1)).contains(&window), "{window} at {scale}");
        assert_eq!(download.ack(rig, 0), 0);
        // A request that comes later is answered with no wait.
        rig.ns += SECOND;
        assert!(u32::from(download.ack(rig, 60_000)) << scale >= 2 * MSS);
    }
}

fn a_window_has_room_for_the_segments_that_are_sent(engine: Engine) {
    let rig = &mut Rig::rule(engine, "rate = '1mbit'");
    // The server asks for 536 bytes, and sends as much as the client takes.
    let mut download = Download::open(rig, Frame::default(), Segment::offer(0), vec![2, 4, 2, 24]);
    download.ack(rig, 60_000);
    for _ in 0..4 {
        download.data(rig, 1);
        assert!(u32::from(download.ack(rig, 60_000)) >= MSS);
    }
}

fn an_acknowledgement_may_cross_two_hooks(engine: Engine) {
    let rig = &mut Rig::rule(engine, RULE);
    let mut download = Download::usual(rig, Frame::default(), 7);
    for _ in 0..5 {
        let window = download.ack(rig, 60_000);
        assert_eq!(download.ack(rig, window), window);
        download.data(rig, 2);
    }
    assert_eq!(count(rig, Counter::CLAMPED), 10);
}

fn no_scale_is_guessed(engine: Engine) {
    type Handshake<'a> = &'a dyn Fn(&mut Rig, &Download);
    let broken = vec![2, 4, 5, 180, 3, 9, 7];
    let twice = [Segment::offer(7), vec![3, 3, 9]].concat();
    let cases: [Handshake; 6] = [
        &|_, _| (),
        &|rig, download| download.syn(rig, Segment::offer(7)),
        &|rig, download| download.syn_ack(rig, Segment::offer(7)),
        // The server has answered an earlier SYN, which had a scale.
        &|rig, download| {
            _ = (download.syn(rig, Vec::new()), download.syn_ack(rig, Segment::offer(7)))
        },
        &|rig, download| _ = (download.syn(rig, broken.clone()), download.syn_ack(rig, Vec::new())),
        &|rig, download| {
            _ = (download.syn(rig, twice.clone()), download.syn_ack(rig, Segment::offer(7)))
        },
    ];
    for (index, handshake) in cases.into_iter().enumerate() {
        let (rig, mut download) =
            (&mut Rig::rule(engine, RULE), Download { frame: Frame::default(), next: 5 });
        handshake(rig, &download);
        download.data(rig, 3);
        assert_eq!(download.ack(rig, 60_000), 60_000, "case {index}");
        assert_eq!(count(rig, Counter::UNCLAMPED), 3, "case {index}");
    }
}

fn signed_segments_are_left_alone(engine: Engine) {
    let option = |kind: u8, len: u8| [vec![kind, len], vec![0; usize::from(len) - 2]].concat();
    let [md5, authentication, multipath] = [option(19, 18), option(29, 16), option(30, 12)];
    for signature in [&md5, &authentication, &multipath] {
        let (rig, options) =
            (&mut Rig::rule(engine, RULE), [Segment::offer(7), signature.clone()].concat());
        let mut download = Download::open(rig, Frame::default(), options.clone(), options);
        download.data(rig, 1);
        assert_eq!((download.ack(rig, 60_000), count(rig, Counter::UNCLAMPED)), (60_000, 1));
    }
    // A key that is set later, and a server that declines to use several paths.
    let rig = &mut Rig::rule(engine, RULE);
    let download = Download::open(
        rig,
        Frame::v6(),
        [Segment::offer(0), multipath].concat(),
        Segment::offer(0),
    );
    assert_eq!(u32::from(download.ack(rig, 60_000)), FIRST_WINDOW);
    for options in [md5, authentication] {
        assert_eq!(
            download.answer(rig, &Segment { options, ..download.bare_ack(60_000) }),
            Some(60_000)
        );
    }
    // IPsec's authentication header, in place of one of options.
    const NEXT_HEADER: usize = 20;
    let mut sealed =
        Frame { options: 1, ..Frame::v6() }.reversed().carrying(&download.bare_ack(60_000));
    sealed[NEXT_HEADER] = 51;
    assert!(rig.passes(&sealed));
    assert_eq!(rig.sent, sealed);
}

fn nothing_is_edited_unless_a_rule_clamps(engine: Engine) {
    let other = "\n[[rule]]\nname = 'b'\ndport = 1\nrate = '1mbit'";
    let rules = [
        "rate = '10mbit'; observe = true",
        "rate = '10mbit'; clamp_window = false",
        "rate = '1000pps'",
        "action = 'pass'",
        "rate = '10mbit'; dport = 2",
    ];
    for rule in rules {
        let rig = &mut Rig::rule(
            engine,
            &format!("{rule}{other}").replacen("rate", "sport = 4000; rate", 1),
        );
        let mut download = Download::usual(rig, Frame::default(), 7);
        download.data(rig, 5);
        assert_eq!(download.ack(rig, 60_000), 60_000, "{rule}");
        assert_eq!((count(rig, Counter::CLAMPED), count(rig, Counter::UNCLAMPED)), (0, 0));
    }
    let pool = |keys: &str, own: &str| {
        format!(
            "[[pool]]\nname = 'p'\nrate = '10mbit'\n{keys}\n[[rule]]\nname = 'a'\npool = 'p'\n{own}"
        )
    };
    for (policy, is_clamped) in [
        (pool("", ""), true),
        (pool("clamp_window = false", ""), false),
        (pool("clamp_window = false", "clamp_window = true"), true),
    ] {
        let rig = &mut Rig::new(engine, &policy);
        let download = Download::usual(rig, Frame::default(), 7);
        assert_eq!(download.ack(rig, 60_000) < 60_000, is_clamped, "{policy}");
    }
}

fn a_stray_syn_changes_nothing_and_an_answered_one_starts_afresh(engine: Engine) {
    let rig = &mut Rig::rule(engine, RULE);
    let mut download = Download::usual(rig, Frame::default(), 7);
    let window = download.ack(rig, 60_000);
    download.syn(rig, Segment::offer(2));
    assert_eq!(download.ack(rig, 60_000), window);
    download.next += 1 << 30;
    download.syn_ack(rig, Segment::offer(2));
    assert_eq!(u32::from(download.ack(rig, 60_000)), FIRST_WINDOW >> 2);
}

fn a_flood_of_syns_takes_no_slot_from_a_connection(engine: Engine) {
    const SLOTS: u32 = 16_384;
    let rig = &mut Rig::rule(engine, &format!("{RULE}; sport = 4000"));
    let mut downloads =
        Vec::from_iter((0..50).map(|port| Download::usual(rig, Frame::default().to_port(port), 7)));
    downloads.iter().for_each(|download| _ = download.ack(rig, 60_000));
    // Even after minutes of silence.
    rig.ns += 600 * SECOND;
    rig.egress = false;
    let syn = Segment { flags: Segment::SYN, ..Segment::default() };
    for source in 0..2 * SLOTS {
        assert!(rig.passes(&Frame { sport: 1, ..Frame::from_source(source) }.carrying(&syn)));
    }
    downloads.push(Download::usual(rig, Frame::default().to_port(99), 7));
    for download in &mut downloads {
        download.data(rig, 1);
        assert!(download.ack(rig, 60_000) < 200);
    }
    assert_eq!(count(rig, Counter::UNCLAMPED), 0);
}

fn a_small_bucket_holds_back_single_acknowledgements(engine: Engine) {
    let rig = &mut Rig::rule(engine, "per = 'all'; rate = '500kbit'; capacity = '180ms'");
    let mut download = Download::usual(rig, Frame::default(), 7);
    download.ack(rig, 60_000);
    download.data(rig, 7);
    assert_eq!(download.answer(rig, &download.bare_ack(60_000)), None);
    assert!(u32::from(download.ack(rig, 60_000)) << 7 >= 2 * MSS);
}

fn clamping_ends_and_resumes_with_its_rule(engine: Engine) {
    let rig = &mut Rig::new(
        engine,
        "[[rule]]\nname = 'a'\nsport = 4000\nrate = '10mbit'\n[[rule]]\nname = 'b'\ndport = 1\nrate = '1mbit'",
    );
    let mut download = Download::usual(rig, Frame::default(), 0);
    download.ack(rig, 20_000);
    for key in ["observe", "clamp_window"] {
        for is_clamped in [false, true] {
            rig.set("a", serde_json::json!({ key: is_clamped != (key == "observe") }));
            rig.ns += SECOND;
            // Past the edge that it has had meanwhile.
            download.data(rig, 42);
            assert_eq!(download.ack(rig, 60_000) < 60_000, is_clamped, "{key}");
        }
    }
}

/// XDP cannot tell whether a card has yet to finish a checksum.
#[test]
fn an_unfinished_checksum_stays_right() {
    for frame in [Frame::default(), Frame::v6()] {
        let rig = &mut Rig::rule(Engine::Core, RULE);
        let download = Download::usual(rig, frame.clone(), 7);
        let (back, start) = (frame.reversed(), frame.transport_offset());
        let mut ack = back.carrying(&download.bare_ack(60_000));
        let seed = !checksum(&back.pseudo_header(ack.len() - start));
        ack[start + CHECKSUM..][..2].copy_from_slice(&seed.to_be_bytes());
        rig.egress = true;
        assert!(rig.passes(&ack));
        assert_eq!(u32::from(back.window_in(&rig.sent)), FIRST_WINDOW >> 7);
        assert_eq!(rig.sent[start + CHECKSUM..][..2], seed.to_be_bytes());
        // So it would be right as a finished one too, if it was before.
        assert_eq!(checksum(&rig.sent[start..]), checksum(&ack[start..]));
    }
}
