//! The words of gauges, exchanges, challenges and tickets.

use shaper_common::abi::{connection::Exchange, defence::Class};
use shaper_lab::frame::{Frame, Segment};

use super::{
    native::{ROUNDS, assert_each, rig, sums},
    race,
};
use crate::{
    floods::traffic::segment,
    rig::{Rig, SECOND},
};

fn defended(pool: &str, rule: &str) -> Rig {
    rig(&format!(
        "[[pool]]; name = 'p'; defend = true; {pool}; [[rule]]; name = 'a'; pool = 'p'; {rule}"
    ))
}

/// Of each class, passed or not.
fn offered(rig: &Rig) -> [u64; 3] {
    let tallies = &rig.view.memory.defenders[rig.view.pool_slots()[0]].tallies;
    Class::ALL.map(|class| [false, true].map(|it| tallies[class.tally(it)].get()[0]).iter().sum())
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn each_flooded_limit_keeps_its_bound_its_clients_and_its_counts() {
    for (pool, rule, rate) in [
        ("rate = '400pps'", "per = 'src'", 400),
        ("rate = '1mpps'", "per = 'dst'; rate = '400pps'", 400),
        ("", "per = 'src'", 2000),
    ] {
        let mut rig = defended(pool, rule);
        // Both CPUs meet a client in each tenth round, and later a forged source in the others.
        let (second, start) = (rate * 5 / 2, rate as u32 * 10);
        let frame = |round: u32, _| match round {
            _ if round.is_multiple_of(10) => Frame::default().bytes(),
            _ if round < start => vec![0; 60],
            _ => Frame::from_source(round).bytes(),
        };
        let passed =
            race(&mut rig, start + ROUNDS, |round| SECOND + round * SECOND / second, frame);
        assert_each(passed.iter().copied().step_by(10), |both| both == 2);
        let seconds = sums(&passed[(u64::from(start) + second) as usize..], second as usize);
        assert_each(seconds, |it| it.abs_diff(rate) <= rate / 40);
        let all = offered(&rig).iter().sum::<u64>();
        assert_eq!(all, 2 * u64::from(start / 10 + ROUNDS));
        let samples = rig.view.memory.floods[0].samples_taken.get();
        assert!((all / 5..all / 3).contains(&samples), "{samples} of {all}");
    }
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn both_ends_of_an_exchange_are_noted() {
    const BOTH: u8 = Exchange::SENT | Exchange::SENT << 1;
    let mut rig = defended("rate = '1gpps'", "per = 'src'");
    // Each flow has its slot after one round, and in the next second both ends write to it.
    let frame = |round: u32, cpu| match Frame::from_source(round / 2) {
        frame if round % 2 == 1 && cpu == 1 => frame.reversed().bytes(),
        frame => frame.bytes(),
    };
    race(&mut rig, 5000, |round| (round + 1) * 2 * SECOND, frame);
    let entries = rig.view.memory.connections.iter().flat_map(|set| &set.entries);
    let exchanges = Vec::from_iter(entries.filter_map(|it| it.status.get().as_exchange()));
    assert!(exchanges.len() >= 2490, "{}", exchanges.len());
    assert!(exchanges.iter().all(|it| it.flags & BOTH == BOTH && it.lower_at == it.higher_at));
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn challenges_and_tickets_keep_their_bounds() {
    let syn = |source| Frame::from_source(source).carrying(&segment(Segment::SYN, 1000, 0));
    // Each CPU may take one more than there is room for.
    for (keys, step, bound) in [("", 0, 125), ("challenge_rate = '1kpps'", 256, 250)] {
        let mut rig = defended(&format!("rate = '400pps'; {keys}"), "per = 'src'");
        race(&mut rig, 2000, |_| SECOND, |round, _| syn(round * step));
        assert!((bound..=bound + 1).contains(&rig.stats().challenges.sent));
    }

    let (mut rig, client) = (defended("rate = '400pps'", "per = 'src'"), 1 << 23);
    race(&mut rig, 100, |_| SECOND, |round, _| syn(round << 8));
    rig.ns = SECOND;
    assert!(!rig.passes(&syn(client)) && rig.is_challenged);
    let number = rig.challenge_number(&Frame::default());
    let reset = Frame::from_source(client).carrying(&segment(Segment::RST, number, 0));
    race(&mut rig, 1, |_| SECOND, |_, _| reset.clone());
    race(&mut rig, 100, |_| SECOND, |_, _| syn(client));
    assert!((16..=32).contains(&offered(&rig)[Class::Proven as usize]));
}
