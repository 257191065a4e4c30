//! `ban` and `unban`.

use std::time::Duration;

use anyhow::{Context, Result};
use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use serde_json::{Value as Json, json};
use shaper_common::abi::ban::{Ban, Network, Origin, Prefix};
use shaper_engine::{
    clock::moment,
    report::bans::{BanChange, Owner, SavedBan, net_of, prefix_of},
    text::{counted, grouped},
};
use shaper_policy::{
    Policy, refuse,
    syntax::{
        problems::{Problems, first_few},
        quantity::Time,
        values::Net,
    },
};

use super::{Bans, list::BanList, name_of, table::Table};
use crate::{
    daemon::author::Author,
    state::unban_log::{Unban, Via, digest},
};

const LONGEST_REASON: usize = 255;
const MOST_OWNERS: usize = 100;
const MOST_WARNINGS: usize = 20;

/// What a ban is to be.
pub struct Terms<'a> {
    pub lasts: Option<Time>,
    /// The prefixes that have a time of their own.
    pub timeouts: &'a [(Net, Time)],
    pub reason: &'a str,
    /// It shortens no ban, and has an owner of its own.
    pub keeps_longer: bool,
}

/// Who gives a command, and whether they only ask what it would do.
#[derive(Clone, Copy)]
pub struct Order<'a> {
    pub author: &'a Author,
    pub dry_run: bool,
}

impl Order<'_> {
    /// How it has come, and when it was given.
    fn arrival(self, now: Timestamp) -> (Via, Timestamp) {
        match self.author.remote().map(|it| it.waiting_since) {
            None => (Via::Socket, now),
            Some(None) => (Via::Fleet, now),
            Some(Some(sent)) => (Via::Backlog, sent.min(now)),
        }
    }

    /// Adds the name of a token to the words and the details of an event.
    fn signed(self, what: String, mut details: Json) -> (String, Json) {
        let Some(holder) = self.author.holder() else { return (what, details) };
        details["token"] = holder.name.clone().into();
        (format!("{what} ({})", self.author), details)
    }
}

impl Bans {
    pub fn add(
        &self,
        nets: &[Net],
        Terms { lasts, timeouts, reason, keeps_longer }: Terms,
        order: Order,
        policy: &Policy,
    ) -> Result<BanChange> {
        if reason.chars().count() > LONGEST_REASON {
            refuse!("a reason may have {LONGEST_REASON} characters at most");
        }
        let (mut prefixes, mut list) = (prefixes_of(nets)?, self.catch_up(policy)?);
        let now = moment();
        let (via, since) = order.arrival(now.wall);
        let age = Time(Duration::try_from(now.wall.duration_since(since)).unwrap_or_default());
        let end = |time: Time| now.ticks + time.ticks().saturating_sub(age.ticks());
        let owner = if keeps_longer { Owner::Jail } else { Owner::Person };
        let ban = SavedBan::new(owner, reason.into(), since, lasts.map_or(Ban::FOREVER, end));
        let ban = SavedBan { is_shared: via != Via::Socket, ..ban };
        let ends = HashMap::from_iter(timeouts.iter().map(|it| (prefix_of(it.0), end(it.1))));
        let until = |prefix: &Prefix| ends.get(prefix).copied().unwrap_or(ban.until);
        let ban_on = |prefix: &Prefix| SavedBan { until: until(prefix), ..ban.clone() };

        if via == Via::Backlog {
            let is_unbanned = list.unbans.forestalling(since, now.wall);
            let is_newer =
                |it: &SavedBan| it.has_owner_of(&ban) && !it.is_shared && it.since > since;
            // What has been said of a prefix on this host since then stands.
            prefixes.retain(|prefix| {
                !is_unbanned(*prefix, &ban) && !list.manual.get(*prefix).iter().any(is_newer)
            });
        }
        let table = &mut list.manual;
        if keeps_longer {
            prefixes.retain(|prefix| {
                let own = table.get(*prefix).iter().filter(|it| it.has_owner_of(&ban));
                own.map(|it| it.until).max() <= Some(until(prefix))
            });
        }
        ensure_room(table, &prefixes, &ban)?;
        let warnings =
            prefixes.iter().filter_map(|prefix| longer_ban(table, *prefix, &ban_on(prefix)));
        let mut warnings = Vec::from_iter(warnings.take(MOST_WARNINGS));
        let how = lasts.map(|time| format!(" for {time}")).unwrap_or_default();
        let why =
            if reason.is_empty() { String::new() } else { format!(", for the reason `{reason}`") };
        let outcome =
            |warnings| outcome("banned", &prefixes, &format!("{how}{why}"), order, warnings);
        if order.dry_run {
            return Ok(outcome(warnings));
        }
        let added = prefixes.iter().try_for_each(|prefix| table.add(*prefix, ban_on(prefix)));
        self.count(&list);
        drop(list);
        added.context("only some of the bans are in force")?;

        let details = json!({"reason": reason, "seconds": lasts.map(|it| it.0.as_secs_f64())});
        let (what, details) = order.signed(format!("banned by hand{how}"), details);
        self.announce("banned", &prefixes, &what, details);
        warnings.extend(self.save().err().map(unsaved));
        Ok(outcome(warnings))
    }

    /// Lifts the bans on `nets`, or else all. With a `reason`, only those that have it.
    pub fn lift(
        &self,
        nets: Option<&[Net]>,
        reason: Option<&str>,
        order: Order,
        policy: &Policy,
    ) -> Result<BanChange> {
        let named = nets.map(prefixes_of).transpose()?;
        let mut list = self.catch_up(policy)?;
        let (via, at) = order.arrival(Timestamp::now());
        let all = Unban { number: 0, prefix: None, reason: reason.map(digest), at, via };
        let unbans = match &named {
            Some(named) => named.iter().map(|it| Unban { prefix: Some(*it), ..all }).collect(),
            None => vec![all],
        };
        let lifted = unbans.into_iter().flat_map(|it| match order.dry_run {
            true => list.lifted_by(it),
            false => list.lift(it),
        });
        let lifted = distinct(lifted.map(|it| it.within(Network::ALL)));
        let meant = named.as_deref().unwrap_or(&lifted);
        if order.dry_run {
            let going = HashSet::from_iter(&lifted);
            let stays = |table: &Table, it: Prefix| {
                !going.contains(&it.within(Network::ALL))
                    || table.get(it).iter().any(|ban| !all.lifts(ban))
            };
            return Ok(outcome("unbanned", &lifted, "", order, leftovers(&list, meant, stays)));
        }
        let mut warnings = leftovers(&list, meant, |_, _| true);
        self.count(&list);
        let (what, details) = order.signed("unbanned by hand".into(), json!({"expired": false}));
        self.announce_free(&list, &lifted, &what, details);
        drop(list);
        warnings.extend(self.save().err().filter(|_| !self.are_unbans_safe()).map(unsaved));
        Ok(outcome("unbanned", &lifted, "", order, warnings))
    }
}

fn outcome(
    verb: &str,
    prefixes: &[Prefix],
    terms: &str,
    Order { dry_run, .. }: Order,
    warnings: Vec<String>,
) -> BanChange {
    const MOST_NAMED: usize = 10;
    let who = first_few(prefixes, MOST_NAMED, |it| name_of(*it));
    let changes = Vec::from_iter(who.map(|who| format!("{verb} {who}{terms}")));
    BanChange { changed: !prefixes.is_empty(), count: prefixes.len(), changes, dry_run, warnings }
}

fn ensure_room(table: &Table, prefixes: &[Prefix], ban: &SavedBan) -> Result<(), Problems> {
    let others = |prefix| table.get(prefix).iter().filter(|it| !it.has_owner_of(ban)).count();
    if let Some(prefix) = prefixes.iter().find(|it| others(**it) >= MOST_OWNERS) {
        let net = net_of(*prefix);
        refuse!("{net} is banned for {MOST_OWNERS} other reasons already, so no ban is made");
    }
    let new = prefixes.iter().filter(|it| table.get(**it).is_empty()).count();
    let (held, room) = (table.count(), Origin::Manual.capacity());
    if held + new > room as usize {
        let [new, held, room] = [new as u64, held as u64, room.into()].map(grouped);
        refuse!(
            "there is room for {room} bans, and {held} are in force; these {new} more do not fit, so none is made"
        );
    }
    Ok(())
}

/// Tells a person that the prefix has a longer ban, and what becomes of that.
fn longer_ban(table: &Table, prefix: Prefix, ban: &SavedBan) -> Option<String> {
    let longest = table.get(prefix).iter().max_by_key(|it| it.until);
    let longest = longest.filter(|it| it.until > ban.until && ban.owner == Owner::Person)?;
    let net = net_of(prefix);
    Some(match longest.has_owner_of(ban) {
        true => format!("{net} was banned for longer; --keep-longer leaves such a ban alone"),
        false => format!("{net} stays banned for longer, for the reason `{}`", longest.text),
    })
}

/// Tells of the bans that still touch the prefixes of an unban.
fn leftovers(
    list: &BanList,
    prefixes: &[Prefix],
    stays: impl Fn(&Table, Prefix) -> bool,
) -> Vec<String> {
    let stays = &stays;
    let still_banned = prefixes.iter().filter_map(|prefix| {
        let narrowest =
            list.tables().map(|table| table.covering(*prefix).find(|it| stays(table, *it)));
        let (own, wider) =
            (net_of(*prefix), narrowest.into_iter().flatten().max_by_key(|it| it.len)?);
        Some(match wider.len == prefix.len {
            true => format!("{own} is still banned, for another reason"),
            false => format!("{own} is still banned, as a part of {}", name_of(wider)),
        })
    });
    let mut warnings = Vec::from_iter(still_banned.take(MOST_WARNINGS));
    if let &[prefix] = prefixes {
        let within = list
            .tables()
            .into_iter()
            .flat_map(|table| table.within(prefix).filter(move |it| stays(table, *it)));
        if let inside @ 1.. = within.filter(|it| it.len > prefix.len).count() {
            let (inside, net) = (counted(inside as u64, "ban"), net_of(prefix));
            warnings
                .push(format!("that leaves {inside} inside it, which `shaper bans {net}` lists"));
        }
    }
    warnings
}

fn unsaved(error: anyhow::Error) -> String {
    format!("this is in force, but would not outlast a stop: {error:#}")
}

fn prefixes_of(nets: &[Net]) -> Result<Vec<Prefix>, Problems> {
    if let Some(net) = nets.iter().find(|net| net.0.prefix_len() == 0) {
        refuse!("{net} is everybody: use a rule with `--action drop` for that");
    }
    Ok(distinct(nets.iter().copied().map(prefix_of)))
}

/// In the order given.
pub(super) fn distinct(prefixes: impl Iterator<Item = Prefix>) -> Vec<Prefix> {
    let mut seen = HashSet::default();
    prefixes.filter(|prefix| seen.insert(*prefix)).collect()
}
