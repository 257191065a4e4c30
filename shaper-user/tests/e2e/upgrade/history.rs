//! Each packet is in the history once, whichever version has counted it or saved it.

use nix::sys::signal::{SIGKILL, SIGTERM, SIGUSR2};
use shaper_lab::{frame::Frame, net::Pair, shaper::Shaper, traffic::Wire};

use super::{host::RUN, released};

const POLICY: &str = "hook = 'tc'
    [[pool]]\nname = 'town'\ndownload = '1gbit'\nupload = '1gbit'
    [[subscribers]]\nfile = 'plans.csv'\npool = 'town'";
const ONLY_ANN: &str = "name,addresses,download,upload\nann,10.0.0.1,1gbit,1gbit\n";

fn uploaded(shaper: &Shaper, name: &str) -> u64 {
    let usage = shaper.json(&format!("usage {name} --since 30d"));
    usage["accounts"][0]["directions"][1]["passed"]["packets"].as_u64().unwrap()
}

#[test]
#[ignore = "needs root"]
fn the_history_goes_on_however_the_release_has_ended() {
    for signal in [SIGUSR2, SIGKILL, SIGTERM] {
        let pair = Pair::create();
        let (mut shaper, wire) = (released(&pair.receiver), Wire::open(&pair.sender, "eth0"));
        let upload = |source, packets| wire.repeat(&Frame::from_source(source), packets);
        shaper.write("plans.csv", format!("{ONLY_ANN}bob,10.0.0.2,1gbit,1gbit\n"));
        shaper.start_with(POLICY);
        // These reach the disk, and the next ones only the kernel.
        upload(1, 1);
        assert!(shaper.stop(SIGTERM).success());
        shaper.start(RUN);
        upload(1, 2);
        // Bob leaves, so his count waits in the run directory.
        upload(2, 4);
        shaper.write("plans.csv", ONLY_ANN);
        shaper.ok("apply policy.toml");
        shaper.stop(signal);
        upload(1, 8);
        let mut ann = if signal == SIGTERM { 3 } else { 11 };

        shaper.program = crate::this_version().into();
        for _ in 0..2 {
            shaper.start(RUN);
            upload(1, 16);
            ann += 16;
            let history = ["ann", "bob", "town"].map(|name| uploaded(&shaper, name));
            assert_eq!(history, [ann, 4, ann + 4], "{signal}");
            assert!(shaper.stop(SIGTERM).success());
        }
    }
}
