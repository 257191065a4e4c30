//! The flow table under a flood of forged sources.

use shaper_lab::frame::Frame;
use shaper_policy::fixtures::policy;

use super::rig::{Engine, Rig, SECOND};

on_every_engine!(native: heavy_senders_stay_limited_and_light_ones_pass, too_many_heavy_senders_are_still_limited);

fn rig(engine: Engine, rules: &str) -> Rig {
    Rig::with(engine, policy(&format!("[daemon]\nmax_flows = 256\n{rules}")))
}

/// The forged sources fall under a slow rule, so that each holds its slot for long.
fn heavy_senders_stay_limited_and_light_ones_pass(engine: Engine) {
    const SECONDS: u64 = 10;
    let rules = "[[rule]]\nname = 'slow'\ndport = 1\nper = 'src'\nrate = '1/min'
                 [[rule]]\nname = 'a'\nper = 'src'\nrate = '100pps'\ncapacity = 100";
    for flooded_port in [1, 5000] {
        let mut rig = rig(engine, rules);
        let (early, late) =
            (Frame::between("192.0.2.8", "192.0.2.2"), Frame::between("192.0.2.9", "192.0.2.2"));
        rig.offer(&early, 200, 0);
        let (mut forged, mut passed) = (0, [0; 3]);
        for millisecond in 0..(1 + SECONDS) * 1000 {
            for _ in 0..30 {
                forged += 1;
                rig.offer(&Frame::from_source(forged).to_port(flooded_port), 1, SECOND / 30_000);
            }
            passed[0] += rig.offer(&early, 2, 0);
            if millisecond >= 1000 {
                passed[1] += rig.offer(&late, 2, 0);
                passed[2] += rig.offer(&Frame::default(), u64::from(millisecond % 100 == 0), 0);
            }
        }
        let allowance = 100 + 100 * SECONDS;
        assert!(passed[0] <= allowance + 1, "{passed:?}");
        // Winning a slot is a matter of chance: 16 tries on average, and some slots are lost again.
        assert!((allowance - 1..allowance * 3 / 2).contains(&passed[1]), "{passed:?}");
        assert_eq!(passed[2], 10 * SECONDS);
    }
}

fn too_many_heavy_senders_are_still_limited(engine: Engine) {
    let mut rig = rig(engine, "[[rule]]\nname = 'a'\nper = 'src'\nrate = '10pps'");
    let frames = Vec::from_iter((0..1024).map(Frame::from_source));
    let mut second = || {
        (0..100)
            .flat_map(|_| &frames)
            .map(|frame| rig.offer(frame, 1, SECOND / 102_400))
            .sum::<u64>()
    };
    second();
    let passed = second();
    assert!((2000..1024 * 10).contains(&passed), "{passed}");
    let counters = rig.counters("a");
    assert!(
        counters.reasons["table_full"] > 0
            && counters.untracked.packets >= counters.reasons["table_full"]
    );
}
