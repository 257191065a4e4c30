//! Chooses the few aggregates that make up a flood, and the addresses that stand out in it.

use std::collections::VecDeque;

use shaper_common::abi::{
    defence::{Rank, SIGNATURES},
    key::{Address, Field, Key},
};
use shaper_policy::syntax::{
    quantity::Unit,
    ranges::{halves, net_at, point_of, prefix_mask},
    values::Net,
};

use super::{
    aggregate::Aggregate,
    sample::{Sampled, ranked, weight_of},
};
use crate::report::attacks::{Party, SignatureReport, rounded};

pub const FEWEST_SAMPLES: usize = 8;
const MOST_PARTIES: usize = 10;

/// The heaviest first. `samples` are what flooded limits have met, passed or not.
pub fn heavy_aggregates<'a>(
    samples: impl IntoIterator<Item = &'a Sampled>,
    unit: Unit,
) -> Vec<Aggregate> {
    let mut groups: [Vec<&Sampled>; Rank::GROUPS] = Default::default();
    samples.into_iter().for_each(|it| groups[usize::from(it.group) % Rank::GROUPS].push(it));
    let weight = |group: &[&Sampled]| weight_of(group.iter().copied(), unit);
    let refused =
        |group: &[&Sampled]| weight_of(group.iter().copied().filter(|it| it.is_refused()), unit);
    let all: f64 = groups.iter().map(|it| weight(it)).sum();
    let passed = all - groups.iter().map(|it| refused(it)).sum::<f64>();
    let mut aggregates = Vec::new();
    while aggregates.len() < SIGNATURES {
        // A light rest that the first signature does not cover is more likely to be new clients.
        let least = if aggregates.is_empty() { 0.0 } else { f64::max(passed / 2.0, all / 50.0) };
        // Sources that lose next to nothing fit into the limit, whatever they send.
        let is_heavy = |group: &&mut Vec<&Sampled>| {
            group.len() >= FEWEST_SAMPLES
                && weight(group) >= least
                && refused(group) >= weight(group) / 20.0
        };
        let heavy = groups.iter_mut().filter(is_heavy);
        let Some(group) = heavy.max_by(|a, b| weight(a).total_cmp(&weight(b))) else { break };
        // The last signature has to take in nearly all that is left.
        let part = if aggregates.len() + 1 == SIGNATURES { 0.9 } else { 0.3 };
        let Some(aggregate) = Aggregate::narrowest(group, weight(group) * part, unit) else {
            break;
        };
        group.retain(|it| !aggregate.covers(it));
        aggregates.push(aggregate);
    }
    aggregates.sort_by(|a, b| b.weight.total_cmp(&a.weight));
    aggregates
}

/// Sources of two groups may send the same, which to a reader is one signature. `all` is the weight of
/// all samples.
pub fn reports(
    aggregates: &[Aggregate],
    all: f64,
    clients: &VecDeque<Sampled>,
) -> Vec<SignatureReport> {
    let mut reports = Vec::<SignatureReport>::new();
    for report in aggregates.iter().map(|it| it.report(all, clients)) {
        match reports.iter_mut().find(|it| it.conditions() == report.conditions()) {
            Some(same) => {
                same.share = rounded(same.share + report.share).min(1.0);
                same.sources_repeat |= report.sources_repeat;
            }
            None => reports.push(report),
        }
    }
    reports.sort_by(|a, b| b.share.total_cmp(&a.share));
    reports
}

/// The addresses that have at least this `share` of the samples, and then the narrowest prefixes that
/// have as much of the rest. The heaviest come first.
pub fn parties(
    samples: &[Sampled],
    end: fn(&Key) -> Address,
    share: f64,
    unit: Unit,
) -> Vec<Party> {
    const LENGTHS: [[u32; 2]; 4] = [[32, 128], [24, 64], [16, 48], [8, 32]];
    let (all, mut rest, mut parties) =
        (weight_of(samples, unit), Vec::from_iter(samples), Vec::new());
    for lengths in LENGTHS {
        let prefix = |it: &Sampled| {
            let len = lengths[usize::from(it.key.is_v6())];
            (it.key.get(Field::FAMILY), point_of(end(&it.key)) & prefix_mask(len), len)
        };
        let heavy = ranked(rest.iter().copied(), unit, prefix).into_iter();
        for (heavy @ (family, point, len), weight) in heavy.take_while(|it| it.1 >= all * share) {
            // A sample or two prove nothing.
            if rest.iter().filter(|it| prefix(it) == heavy).count() < FEWEST_SAMPLES {
                continue;
            }
            rest.retain(|it| prefix(it) != heavy);
            let address = net_at(family, halves(point), len).map(Net);
            parties.extend(address.map(|address| Party { address, share: rounded(weight / all) }));
        }
    }
    parties.sort_by(|a, b| b.share.total_cmp(&a.share));
    parties.truncate(MOST_PARTIES);
    parties
}
