//! `docs/guides/web.md`, with nginx.

use std::time::Duration;

use shaper_lab::{
    frame::{Frame, TCP},
    site::{Flood, Site, Trial, WEB},
    traffic::Wire,
    wait_until,
};

use super::{Guide, Machine};

/// A trial waits no longer for a page.
pub const PATIENCE: Duration = Duration::from_secs(3);

pub fn trial(flood: Option<Flood>) -> Trial {
    Trial {
        peacetime: Duration::from_secs(1),
        lasts: Duration::from_secs(4),
        ..Trial::new(flood, 10_000.0)
    }
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn visitors_are_served_with_and_without_a_flood_and_one_address_is_limited() {
    let site = Site::new(false, false);
    let (mut guide, mut server) = (Guide::open("web"), Machine::new(site.server()));
    guide.follow_to("systemctl enable", &mut server);
    let dropped = |server: &Machine, rule: usize| {
        server.shaper.json("stats")["rules"][rule]["dropped"]["packets"].as_u64().unwrap()
    };

    let crowd = Trial { visitors_per_second: 200, has_upload: true, ..trial(None) }.run(&site);
    assert!(crowd.served_within(PATIENCE) > 0.95 && crowd.uploaded_bytes > 0, "{crowd:?}");
    assert_eq!([dropped(&server, 0), dropped(&server, 1)], [0, 0]);

    let flooded = trial(Some(Flood::Syn)).run(&site);
    assert!(flooded.served_within(PATIENCE) > 0.95, "{flooded:?}");
    assert!(dropped(&server, 0) > flooded.flood_packets / 2);
    guide.follow_to("shaper attacks", &mut server);

    let (wire, before) = (Wire::open(&site.pair.sender, "eth0"), dropped(&server, 0));
    let syn = Frame { proto: TCP, syn: true, len: 0, ..Frame::default().to_port(WEB) };
    wait_until("one address has run into its own limit", || {
        wire.repeat(&syn, 500);
        dropped(&server, 0) > before && server.shaper.ok("stats connects").contains("overflow")
    });
    guide.follow_to("systemctl disable", &mut server);
}
