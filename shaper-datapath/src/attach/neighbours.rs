//! Other programs on our TC hooks.
//!
//! A program that accepts or redirects a packet ends the chain, and nothing tells whether it will.
//! So ours has to run first, and moves back to the front when another has got ahead of it.

use std::{
    collections::BTreeMap,
    io,
    time::{Duration, Instant},
};

use super::{link, site::Site};

/// A neighbour that insists on running first would otherwise swap places with us for ever.
const MOST_MOVES: usize = 5;
const PERIOD: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct Neighbours {
    /// The programs on each TCX hook at the last look.
    seen: BTreeMap<Site, Vec<u32>>,
    moves: BTreeMap<Site, Vec<Instant>>,
}

impl Neighbours {
    /// The ids of the programs on a TCX hook, in the order in which they run.
    pub fn look(&mut self, site: Site) -> io::Result<Vec<u32>> {
        let programs = link::tcx_programs(site)?;
        self.seen.insert(site, programs.clone());
        Ok(programs)
    }

    /// Since the last look. The kernel sends no event for a TCX hook.
    pub fn have_changed(&self) -> bool {
        self.seen.iter().any(|(site, seen)| link::tcx_programs(*site).is_ok_and(|now| now != *seen))
    }

    /// Counts a move to the front, unless there have been too many.
    pub fn may_overtake(&mut self, site: Site, now: Instant) -> bool {
        let moves = self.moves.entry(site).or_default();
        let may = moves.len() < MOST_MOVES;
        moves.extend(may.then_some(now));
        may
    }

    /// Forgets old moves, and tells whether a hook that had too many may move again.
    pub fn may_resume(&mut self, now: Instant) -> bool {
        let mut may = false;
        for moves in self.moves.values_mut() {
            let had_too_many = moves.len() == MOST_MOVES;
            moves.retain(|time| now - *time < PERIOD);
            may |= had_too_many && moves.len() < MOST_MOVES;
        }
        may
    }

    pub fn forget(&mut self, site: Site) {
        self.seen.remove(&site);
        self.moves.remove(&site);
    }
}

/// Names a TCX program. `None` if it is a shaper's, which never ends the chain.
pub fn stranger(id: u32) -> Option<String> {
    match link::program_name(id).ok() {
        Some(name) if name.starts_with("shaper_") => None,
        Some(name) if !name.is_empty() => Some(format!("the TCX program `{name}`")),
        _ => Some(format!("the TCX program with the id {id}")),
    }
}

#[cfg(test)]
mod tests {
    use shaper_engine::report::attachment::Point;

    use super::*;

    #[test]
    fn a_contest_for_one_hook_is_given_up_for_a_while() {
        let (mut neighbours, start) = (Neighbours::default(), Instant::now());
        let site = (1, Point::TcIngress);
        assert_eq!((0..100).filter(|_| neighbours.may_overtake(site, start)).count(), MOST_MOVES);
        assert!(neighbours.may_overtake((1, Point::TcEgress), start));
        let resumes = [PERIOD / 2, PERIOD, PERIOD].map(|time| neighbours.may_resume(start + time));
        assert_eq!(resumes, [false, true, false]);
        assert!(neighbours.may_overtake(site, start + PERIOD));
    }
}
