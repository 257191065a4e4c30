//! One line of a list of addresses.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::{IpNet, Ipv4Net};

use crate::syntax::{
    ranges::{FAMILIES, extent},
    values::{Net, items},
};

/// A family, and a range on its axis.
pub type Extent = (usize, (u128, u128));

/// It borrows its words, since a bad file may have millions that are only counted.
#[derive(Clone, Copy)]
pub enum Flaw<'a> {
    NoAddress(&'a str),
    NoRange(&'a str, &'a str),
    /// Two addresses that may be the ends of a range. They have been taken as two hosts.
    Pair {
        first: IpAddr,
        last: IpAddr,
        is_like_a_range: bool,
    },
    ScoreOrLength(IpAddr, &'a str),
    AddressInRemark(&'a str),
    IpsetOption(&'a str),
    NoTimeout(&'a str),
    SecondSet(&'a str),
}

impl fmt::Display for Flaw<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NoAddress(word) => write!(
                f,
                "`{word}` is no address, prefix or range: write one like 192.0.2.1, 2001:db8::/32 \
                 or 192.0.2.1-192.0.2.9, and # ahead of a comment"
            ),
            Self::NoRange(first, last) => write!(
                f,
                "`{first}-{last}` is no range: write two whole addresses of one family, the lower first"
            ),
            Self::Pair { first, last, .. } => write!(
                f,
                "`{first} {last}` is ambiguous: write {first}-{last} for a range, or two hosts on two lines"
            ),
            Self::ScoreOrLength(address, number) => write!(
                f,
                "`{address} {number}` is ambiguous: write {address}/{number} for a prefix, or # ahead of a score"
            ),
            Self::AddressInRemark(word) => write!(
                f,
                "`{word}` is ambiguous after other words: give it a line of its own, or put # ahead of the comment"
            ),
            Self::IpsetOption(option) => {
                write!(f, "ipset's `{option}` cannot be read: list the addresses that it leaves")
            }
            Self::NoTimeout(word) => write!(f, "`{word}` is no timeout: write a number of seconds"),
            Self::SecondSet(name) => write!(
                f,
                "`{name}` is a second set, which is ambiguous: save one with `ipset save NAME`"
            ),
        }
    }
}

#[derive(Default)]
pub struct LineReader<'a> {
    /// The ipset that the addresses of each family have come from.
    sets: [Option<&'a str>; FAMILIES],
    /// The entries of an ipset that have an end, with their seconds left.
    pub timeouts: BTreeMap<Extent, u32>,
}

impl<'a> LineReader<'a> {
    pub fn read(&mut self, line: &'a str, mut take: impl FnMut(Extent)) -> Result<(), Flaw<'a>> {
        let line = line.bytes().position(|byte| byte == b'#').map_or(line, |end| &line[..end]);
        // A `;` starts a comment only after a space, since it may also stand between addresses.
        let is_comment = |word: &str| word.starts_with(';') || word.starts_with("//");
        let mut words = line.split_whitespace().take_while(move |word| !is_comment(word));
        match words.clone().next() {
            Some("create") if words.clone().count() > 2 => refuse(&["netmask", "bitmask"], words),
            Some("add") if let (Some(set), Some(member)) = (words.nth(1), words.next()) => {
                let extent = entry(member).ok_or(Flaw::NoAddress(member))??;
                if *self.sets[extent.0].get_or_insert(set) != set {
                    return Err(Flaw::SecondSet(set));
                }
                take(extent);
                let options = words.take_while(|word| *word != "comment");
                let timeout = options.clone().skip_while(|word| *word != "timeout").nth(1);
                if let Some(word) = timeout.filter(|seconds| *seconds != "0") {
                    self.timeouts.insert(extent, word.parse().map_err(|_| Flaw::NoTimeout(word))?);
                }
                refuse(&["nomatch"], options)
            }
            Some("add") => Err(Flaw::NoAddress("add")),
            _ => entries(words.flat_map(items).map(|word| word.trim_matches('"')), take),
        }
    }
}

fn refuse<'a>(options: &[&str], mut words: impl Iterator<Item = &'a str>) -> Result<(), Flaw<'a>> {
    words.find(|word| options.contains(word)).map_or(Ok(()), |word| Err(Flaw::IpsetOption(word)))
}

/// One entry or more, and then perhaps a score or a remark.
fn entries<'a>(
    words: impl Iterator<Item = &'a str>,
    mut take: impl FnMut(Extent),
) -> Result<(), Flaw<'a>> {
    let mut words = words.peekable();
    // The entries so far, and the first two if they are single addresses.
    let (mut count, mut hosts) = (0, [None; 2]);
    while let Some(word) = words.next() {
        let Some(found) = entry(word) else {
            return if count == 0 || !may_start_remark(word) {
                Err(Flaw::NoAddress(word))
            } else if let Some(address) = words.find(|word| matches!(entry(word), Some(Ok(_)))) {
                Err(Flaw::AddressInRemark(address))
            } else {
                warning(count, hosts, Some(word), take)
            };
        };
        let mut found = found?;
        if let Some(next) = words.peek().copied()
            && let Some(address) = host(word)
        {
            if matches!(next, "-" | "–") {
                words.next();
                if let Some(last) = words.next_if(|last| host(last).is_some()) {
                    found = range(word, last)?;
                } else if let Some(last) = words.next_if(|last| !may_start_remark(last)) {
                    return Err(Flaw::NoRange(word, last));
                }
            } else if let Some(net) = masked(address, next) {
                words.next();
                found = extent(net);
            } else if count < 2 {
                hosts[count] = Some(address);
            }
        } else if count == 1 {
            hosts[1] = host(word);
        }
        take(found);
        count += 1;
    }
    warning(count, hosts, None, take)
}

/// Looks at what else a line of `count` entries could mean.
fn warning<'a>(
    count: usize,
    hosts: [Option<IpAddr>; 2],
    remark: Option<&'a str>,
    mut take: impl FnMut(Extent),
) -> Result<(), Flaw<'a>> {
    let network = |address| {
        let net = IpNet::new(address, remark?.parse().ok()?).ok()?;
        (net.network() == address && net.broadcast() != address).then_some(net)
    };
    match (count, hosts) {
        (1, [Some(address), _]) if last_byte(address) == 0 && network(address).is_some() => {
            Err(Flaw::ScoreOrLength(address, remark.unwrap_or_default()))
        }
        (2, [Some(first), Some(last)]) => match network(first) {
            // Start, end and length agree, as in DShield's list.
            Some(net) if net.broadcast() == last => {
                take(extent(net));
                Ok(())
            }
            _ if first.is_ipv4() == last.is_ipv4()
                && bits(first) < bits(last).saturating_sub(1) =>
            {
                let is_like_a_range = last_byte(first) == 0 || last_byte(last) == 255;
                Err(Flaw::Pair { first, last, is_like_a_range })
            }
            _ => Ok(()),
        },
        _ => Ok(()),
    }
}

/// `None` if the word does not even start with an address.
fn entry(word: &str) -> Option<Result<Extent, Flaw<'_>>> {
    if !word.bytes().any(|byte| byte == b'.' || byte == b':') {
        return None;
    }
    Net::parse(word).map(|net| Ok(extent(net.0))).or_else(|| {
        let (first, last) = word.split_once('-')?;
        host(first).map(|_| range(first, last))
    })
}

fn range<'a>(first: &'a str, last: &'a str) -> Result<Extent, Flaw<'a>> {
    match [first, last].map(|end| host(end).map(|address| extent(address.into()))) {
        [Some((family, (low, _))), Some((same, (_, high)))] if family == same && low <= high => {
            Ok((family, (low, high)))
        }
        _ => Err(Flaw::NoRange(first, last)),
    }
}

fn host(word: &str) -> Option<IpAddr> {
    word.parse().ok().map(|address: IpAddr| address.to_canonical())
}

/// The network that `address` and a mask such as 255.255.255.0, or Cisco's 0.0.0.255, make up.
fn masked(address: IpAddr, mask: &str) -> Option<IpNet> {
    let (IpAddr::V4(address), Ok(mask)) = (address, mask.parse::<Ipv4Addr>()) else { return None };
    let mask = match mask.octets() {
        _ if address.is_unspecified() || mask.is_unspecified() => return None,
        [255, ..] => mask,
        [0, ..] => !mask,
        _ => return None,
    };
    Ipv4Net::with_netmask(address, mask).ok().map(IpNet::V4)
}

/// A score or a plain word, but nothing that may be a mistyped address or the name of a host.
fn may_start_remark(word: &str) -> bool {
    let word = word.trim_end_matches(['.', ':']);
    let is_score = word.parse::<f64>().is_ok();
    is_score || !(word.contains(['.', ':']) || word.starts_with(['/', '-']))
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn last_byte(address: IpAddr) -> u8 {
    bits(address) as u8
}
