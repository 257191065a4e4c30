//! Rules that go by the firewall mark.

use shaper_common::features::Features;
use shaper_lab::frame::Frame;

use super::rig::{Engine, Rig};

fn the_first_rule_whose_mark_fits_decides(engine: Engine) {
    let rules = [
        (vec![(7, u32::MAX), (0x100, 0xff00)], 5001),
        (vec![(1, 1)], 5000),
        (vec![(0x8000_0000, 0xf000_0000), (0x200, 0xff00)], 5000),
        (vec![(0, u32::MAX)], 5001),
        (vec![(0, 1)], 5000),
    ];
    let sections = rules.iter().enumerate().map(|(index, (marks, port))| {
        let marks = Vec::from_iter(marks.iter().map(|(value, mask)| format!("{value}/{mask:#x}")));
        format!("[[rule]]\nname = '{index}'\nmark = {marks:?}\ndport = {port}\naction = 'pass'\n")
    });
    let mut rig = Rig::new(engine, &String::from_iter(sections));
    let (mut random, mut expected) = (fastrand::Rng::with_seed(1), [0; 5]);
    for _ in 0..2000 {
        let port = random.u16(5000..=5001);
        (rig.mark, rig.egress) = (random.u32(..) & random.u32(..) & 0x9000_0307, random.bool());
        rig.passes(&Frame::default().to_port(port).bytes());
        let fits =
            |marks: &[(u32, u32)]| marks.iter().any(|(value, mask)| rig.mark & mask == *value);
        rules
            .iter()
            .position(|it| it.1 == port && fits(&it.0))
            .inspect(|rule| expected[*rule] += 1);
    }
    assert!(!expected.contains(&0));
    assert_eq!(
        [0, 1, 2, 3, 4].map(|rule| rig.counters(&rule.to_string()).passed.packets),
        expected
    );
}

#[test]
fn in_the_core() {
    the_first_rule_whose_mark_fits_decides(Engine::Core);
}

mod kernel {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn at_tc() {
        the_first_rule_whose_mark_fits_decides(Engine::Tc);
    }

    /// A hook that a change takes away keeps its program until the change is in force.
    #[test]
    #[ignore = "needs root"]
    fn a_program_that_reads_no_metadata_matches_no_rule_on_it() {
        for condition in ["mark = 1", "vni = 1", "cgroup = '/'"] {
            let mut rig = Rig::rule(
                Engine::Xdp,
                &format!("{condition}; direction = 'both'; action = 'drop'"),
            );
            rig.fit(Features::ALWAYS);
            assert!(rig.passes(&Frame::default().bytes()), "{condition}");
        }
    }
}
