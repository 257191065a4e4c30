//! The latest unbans. They are remembered because an earlier ban can still turn up: from another
//! node, or from a database that the disk had no room to change.

use std::{collections::VecDeque, ops::Range};

use foldhash::HashMap;
use jiff::Timestamp;
use shaper_common::abi::ban::{Network, Origin, Prefix};
use shaper_engine::report::bans::SavedBan;

use crate::state::unban_log::{CAPACITY, Unban, Via, digest};

impl Unban {
    /// Whether it takes away a ban on its prefix that the daemon has already.
    pub(super) fn lifts(&self, ban: &SavedBan) -> bool {
        let is_earlier =
            self.via != Via::Backlog || ban.since <= self.at || self.is_queued_with(ban);
        is_earlier && self.means(ban)
    }

    /// Whether it keeps out a ban on its prefix that arrives only now.
    fn forestalls(&self, ban: &SavedBan) -> bool {
        ban.since <= self.at && !self.is_queued_with(ban) && self.means(ban)
    }

    fn means(&self, ban: &SavedBan) -> bool {
        self.reason.is_none_or(|reason| reason == digest(&ban.text))
    }

    /// The fleet's commands come through one queue, whose order is surer than any clock.
    fn is_queued_with(&self, ban: &SavedBan) -> bool {
        self.via != Via::Socket && ban.is_shared && ban.owner.origin() == Origin::Manual
    }
}

pub struct Unbans {
    /// The oldest comes first.
    latest: VecDeque<Unban>,
    pub next_number: u64,
}

impl Unbans {
    pub fn new(latest: Vec<Unban>, least_number: u64) -> Self {
        let next_number = latest.last().map_or(0, |it| it.number + 1).max(least_number);
        Self { latest: latest.into(), next_number }
    }

    /// It gets the next number.
    pub fn push(&mut self, unban: Unban) {
        if self.latest.len() >= CAPACITY {
            self.latest.pop_front();
        }
        self.latest.push_back(Unban { number: self.next_number, ..unban });
        self.next_number += 1;
    }

    pub fn starting_at(&self, first: u64) -> impl Iterator<Item = &Unban> {
        self.latest.range(self.latest.partition_point(|it| it.number < first)..)
    }

    /// Tells whether an unban from number `first` on lifts a ban.
    pub fn lifting(&self, first: u64) -> impl Fn(Prefix, &SavedBan) -> bool + use<> {
        self.lifting_among(first..u64::MAX)
    }

    pub fn lifting_among(&self, numbers: Range<u64>) -> impl Fn(Prefix, &SavedBan) -> bool + use<> {
        let index =
            Index::of(self.starting_at(numbers.start).take_while(|it| it.number < numbers.end));
        move |prefix, ban| index.on(prefix).any(|unban| unban.lifts(ban))
    }

    /// Tells whether an unban is later than a ban that arrives `now`, and was made at `oldest` or after.
    pub fn forestalling(
        &self,
        oldest: Timestamp,
        now: Timestamp,
    ) -> impl Fn(Prefix, &SavedBan) -> bool + use<> {
        // One from the future only shows that the clock has been set back.
        let is_relevant = move |it: &&Unban| (oldest..=now).contains(&it.at);
        let index = Index::of(self.latest.iter().filter(is_relevant));
        // Any prefix may be among those that are forgotten.
        let first = self.latest.front().filter(|_| self.latest.len() >= CAPACITY);
        let forgotten = first.filter(is_relevant).map(|it| Unban { reason: None, ..*it });
        move |prefix, ban| index.on(prefix).chain(&forgotten).any(|unban| unban.forestalls(ban))
    }
}

struct Index(HashMap<Option<Prefix>, Vec<Unban>>);

impl Index {
    fn of<'a>(unbans: impl Iterator<Item = &'a Unban>) -> Self {
        let mut index = Self(HashMap::default());
        unbans.for_each(|unban| index.0.entry(unban.prefix).or_default().push(*unban));
        index
    }

    fn on(&self, prefix: Prefix) -> impl Iterator<Item = &Unban> {
        [Some(prefix.within(Network::ALL)), None]
            .into_iter()
            .filter_map(|it| self.0.get(&it))
            .flatten()
    }
}

#[cfg(test)]
mod tests {
    use shaper_engine::report::bans::Owner;

    use super::*;

    fn time(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn source(number: u64) -> Prefix {
        Prefix::new(1, [number << 32, 0], 32)
    }

    fn ban(owner: Owner, second: i64) -> SavedBan {
        SavedBan { is_shared: true, ..SavedBan::new(owner, "trap".into(), time(second), 0) }
    }

    fn unban(via: Via) -> Unban {
        Unban { number: 0, prefix: Some(source(1)), reason: None, at: time(10), via }
    }

    #[test]
    fn the_clock_decides_only_where_the_order_of_arrival_cannot() {
        let node = || Owner::Node("a".into());
        for (via, ban, lifts, forestalls) in [
            (Via::Socket, ban(node(), 9), true, true),
            (Via::Socket, ban(node(), 11), true, false),
            (Via::Fleet, ban(node(), 11), true, false),
            (Via::Backlog, ban(node(), 9), true, true),
            (Via::Backlog, ban(node(), 11), false, false),
            (Via::Backlog, SavedBan { is_shared: false, ..ban(Owner::Person, 11) }, false, false),
            (Via::Backlog, ban(Owner::Person, 11), true, false),
            (Via::Backlog, ban(Owner::Person, 9), true, false),
            (Via::Socket, ban(Owner::Person, 9), true, true),
        ] {
            let found = (unban(via).lifts(&ban), unban(via).forestalls(&ban));
            assert_eq!(found, (lifts, forestalls), "{via:?} {ban:?}");
        }
    }

    #[test]
    fn an_unban_keeps_out_what_it_means_even_once_it_is_forgotten() {
        let mut unbans = Unbans::new(Vec::new(), 0);
        let kept_out = |unbans: &Unbans, now| {
            let is_late = unbans.forestalling(time(9), time(now));
            [1, 2].map(|it| is_late(source(it).within(Network::UNTAGGED), &ban(Owner::Rule, 9)))
        };
        unbans.push(Unban { prefix: None, reason: Some(digest("other")), ..unban(Via::Socket) });
        assert_eq!(kept_out(&unbans, 20), [false; 2]);
        unbans.push(Unban { reason: Some(digest("trap")), ..unban(Via::Socket) });
        assert_eq!([kept_out(&unbans, 20), kept_out(&unbans, 9)], [[true, false], [false; 2]]);
        for _ in 0..CAPACITY {
            unbans.push(Unban { prefix: Some(source(3)), ..unban(Via::Socket) });
        }
        assert_eq!(kept_out(&unbans, 20), [true; 2]);
    }
}
