//! Files of addresses, as blocklists, routers and `ipset save` write them.

mod line;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use foldhash::HashSet;

use self::line::{Extent, Flaw, LineReader};
use super::{
    addresses::Addresses,
    files::{Provenance, lines},
    problems::{Place, Problems},
    quantity::Time,
    ranges::{FAMILIES, RangesBuilder, prefixes_in},
    values::Net,
};
use crate::model::limits::MAX_LISTED_PREFIXES;

/// The lists that have been read, so that the rules that name one share it. `None` was refused.
#[derive(Clone, Debug, Default)]
pub struct Lists(pub BTreeMap<PathBuf, Option<Addresses>>);

pub fn read(
    path: &Path,
    text: &str,
    provenance: Provenance,
    problems: &mut Problems,
) -> Option<Addresses> {
    let mut families: [RangesBuilder; FAMILIES] = Default::default();
    let errors_before = problems.error_count();
    read_lines(path, text, provenance, problems, |(family, range)| families[family].add(range));
    if problems.error_count() > errors_before {
        return None;
    }
    let addresses = Addresses(families.map(|ranges| Arc::new(ranges.build())));
    if addresses.0.iter().all(|ranges| ranges.is_empty()) {
        problems.note(Place::new(path, None), "it has no addresses, so it matches nothing");
    }
    Some(addresses)
}

/// The entries as they are written, with no neighbours joined and no repeats.
pub struct Prefixes {
    pub nets: Vec<Net>,
    /// Those of them that ipset has given an end, with the time that they have left.
    pub timeouts: Vec<(Net, Time)>,
}

pub fn prefixes(path: &Path, text: &str, problems: &mut Problems) -> Prefixes {
    let (mut nets, mut seen) = (Vec::new(), HashSet::default());
    // One range of IPv6 can take over 250 prefixes, so the size of the file is no bound.
    let take = |extent @ (family, range): Extent| {
        if nets.len() <= MAX_LISTED_PREFIXES && seen.insert(extent) {
            nets.extend(prefixes_in(family, range).map(Net));
        }
    };
    let timeouts = read_lines(path, text, Provenance::New, problems, take).timeouts;
    if nets.len() > MAX_LISTED_PREFIXES {
        let cause = format!("its entries make more than {MAX_LISTED_PREFIXES} prefixes");
        let advice = "drop them with a rule, whose `src_file` keeps a range whole";
        problems.error(Place::new(path, None), format!("{cause}, too many for bans: {advice}"));
    } else if nets.is_empty() && problems.error_count() == 0 {
        problems.warn(Place::new(path, None), "it has no addresses");
    }
    let timeouts = timeouts.into_iter().flat_map(|((family, range), seconds)| {
        let time = Time(Duration::from_secs(seconds.into()).min(Time::LONGEST));
        prefixes_in(family, range).map(move |net| (Net(net), time))
    });
    Prefixes { timeouts: timeouts.take(nets.len()).collect(), nets }
}

fn read_lines<'a>(
    path: &Path,
    text: &'a str,
    provenance: Provenance,
    problems: &mut Problems,
    mut take: impl FnMut(Extent),
) -> LineReader<'a> {
    let (mut reader, errors_before) = (LineReader::default(), problems.error_count());
    for (line, number) in lines(text).zip(1..) {
        let is_sound = problems.error_count() == errors_before;
        let outcome = reader.read(line, |extent| {
            if is_sound {
                take(extent);
            }
        });
        let said = |flaw: Flaw| (Place::new(path, Some(number)), flaw.to_string());
        match outcome {
            Ok(()) => {}
            Err(flaw @ Flaw::Pair { is_like_a_range, .. })
                if !is_like_a_range || provenance != Provenance::New =>
            {
                problems.warn_with(|| said(flaw));
            }
            Err(flaw) => problems.error_with(|| said(flaw)),
        }
    }
    reader
}
