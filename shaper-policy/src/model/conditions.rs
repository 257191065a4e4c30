//! Which packets a rule takes, as sets of points along the classifier's axes.

use std::sync::Arc;

use shaper_common::{
    abi::{
        compiled_policy::axis,
        key::{Field, traits},
        side::Direction,
    },
    parse::{
        Vni,
        protocol::{ICMP, ICMPV6, TCP, UDP},
    },
};

use super::meta::Meta;
use crate::syntax::{
    addresses::Addresses,
    fields::{Fields, is_on},
    ranges::{FAMILIES, Ranges},
    values::{Action, Directions, Dscp, Glob, List, Proto, Span},
};

pub const AXES: usize = axis::OF_RULES as usize;

pub fn axis_of(field: Field) -> usize {
    fields().find(|it| it.1 == field).expect("a field with an axis").0 as usize
}

/// The fields of a key that have an axis, each with that.
pub fn fields() -> impl Iterator<Item = (u32, Field)> {
    (axis::FIRST_FIELD..)
        .zip(axis::FIELDS)
        .chain([(axis::TTL, Field::TTL), (axis::KIND, Field::KIND)])
}

/// A conjunction: on each axis the points that it accepts, or `None` for any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Term(pub [Option<Arc<Ranges>>; AXES]);

impl Term {
    fn narrow(&mut self, axis: usize, ranges: &Arc<Ranges>) {
        let narrowed = self.0[axis].as_ref().map(|old| Ranges::intersection(old, ranges));
        self.0[axis] = Some(narrowed.unwrap_or_else(|| ranges.clone()));
    }

    fn with(mut self, field: Field, ranges: &Arc<Ranges>) -> Self {
        self.narrow(axis_of(field), ranges);
        self
    }

    fn with_addresses(mut self, first_axis: u32, addresses: &Addresses) -> Self {
        for (axis, ranges) in (first_axis as usize..).zip(&addresses.0) {
            self.narrow(axis, ranges);
        }
        self
    }

    /// The same, but an unread protocol, port or kind meets whatever it asks of that.
    pub fn with_unread(mut self) -> Self {
        let unread = (Field::UNREAD.into(), Field::UNREAD.into());
        for field in [Field::PROTO, Field::SPORT, Field::DPORT, Field::KIND] {
            if let Some(ranges) = &mut self.0[axis_of(field)] {
                *ranges = Arc::new([unread].into_iter().chain(ranges.iter()).collect());
            }
        }
        self
    }

    fn is_satisfiable(&self) -> bool {
        any_packet(|axis| self.0[axis].as_ref().is_none_or(|ranges| !ranges.is_empty()))
    }

    fn covers(&self, other: &Self) -> bool {
        // Addresses come last, since they may be many.
        self.0.iter().zip(&other.0).rev().all(|pair| match pair {
            (None, _) => true,
            (Some(_), None) => false,
            (Some(ours), Some(theirs)) => ours.covers(theirs),
        })
    }

    fn overlaps(&self, other: &Self) -> bool {
        any_packet(|axis| match (&self.0[axis], &other.0[axis]) {
            (Some(ours), Some(theirs)) => ours.overlaps(theirs),
            (Some(only), None) | (None, Some(only)) => !only.is_empty(),
            (None, None) => true,
        })
    }

    /// Whether it takes all packets in a direction, apart from what it asks on the axes `besides`.
    pub fn takes_all(&self, direction: Direction, besides: std::ops::Range<usize>) -> bool {
        let first = [0, traits::EGRESS.into()][direction];
        self.0.iter().enumerate().all(|(axis, ranges)| match ranges {
            Some(ranges) if axis == axis_of(Field::TRAITS) => {
                ranges.contains((first, first + u128::from(traits::EGRESS) - 1))
            }
            Some(_) => besides.contains(&axis),
            None => true,
        })
    }
}

/// Whether some packet passes on all of its axes. `is_open` tells whether an axis accepts any
/// point.
fn any_packet(is_open: impl Fn(usize) -> bool) -> bool {
    let has_both_ends =
        |family| [axis::SRC, axis::DST].iter().all(|it| is_open(*it as usize + family));
    (axis::FIRST_FIELD as usize..AXES).all(&is_open) && (0..FAMILIES).any(has_both_ends)
}

/// A packet matches if it is on one of the interfaces, and meets `meta` and one of the terms.
#[derive(Debug, PartialEq, Eq)]
pub struct Conditions {
    pub direction: Directions,
    pub interfaces: Interfaces,
    pub meta: Meta,
    /// Alternatives. `addr`, `port` and address lists each give several. It is empty if no packet
    /// can match.
    pub terms: Vec<Term>,
    /// It also takes a packet whose protocol or ports are [unread](Field::UNREAD). A rule that lets
    /// all pass does not, or hiding them would be a way past the rules after it.
    pub takes_unread: bool,
}

/// `None` is every interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interfaces(pub Option<List<Glob>>);

impl Interfaces {
    pub fn include(&self, name: &str) -> bool {
        self.0.as_ref().is_none_or(|globs| globs.0.iter().any(|glob| glob.matches(name)))
    }

    pub fn overlap(&self, other: &Self) -> bool {
        let (Some(ours), Some(theirs)) = (&self.0, &other.0) else { return true };
        ours.0.iter().any(|glob| theirs.0.iter().any(|other| glob.shared_with(other).is_some()))
    }

    pub fn cover(&self, other: &Self) -> bool {
        let Some(ours) = &self.0 else { return true };
        let covered = |theirs| ours.0.iter().any(|glob| glob.covers(theirs));
        other.0.as_ref().is_some_and(|theirs| theirs.0.iter().all(covered))
    }
}

impl Conditions {
    /// Whether every packet that goes this way meets them.
    pub fn takes_all(&self, direction: Direction) -> bool {
        let is_everywhere = self.interfaces.0.is_none() && self.meta == Meta::default();
        is_everywhere && self.terms.iter().any(|term| term.takes_all(direction, 0..0))
    }

    /// Whether they ask for nothing but the direction.
    pub fn is_unconditional(&self) -> bool {
        Direction::BOTH.into_iter().all(|it| !self.direction.includes(it) || self.takes_all(it))
    }

    pub fn new(
        fields: &Fields,
        src_list: Option<&Addresses>,
        dst_list: Option<&Addresses>,
    ) -> Self {
        let passes = fields.action == Some(Action::Pass);
        let direction =
            fields.direction.unwrap_or(if passes { Directions::Both } else { Directions::Ingress });

        let of_protocols =
            |List(all): &List<Proto>| points(Field::PROTO, all.iter().map(|it| it.0));
        let of_dscps = |List(all): &List<Dscp>| points(Field::DSCP, all.iter().map(|it| it.0));
        let mut term = Term::default().with(Field::TRAITS, &accepted_traits(fields, direction));
        let has_ports = fields.has_ports();
        for (field, ranges) in [
            (Field::PROTO, fields.proto.as_ref().map(of_protocols)),
            (Field::PROTO, has_ports.then(|| points(Field::PROTO, [TCP, UDP]))),
            (Field::PROTO, is_on(fields.tcp_syn).then(|| points(Field::PROTO, [TCP]))),
            (Field::PROTO, fields.tcp_flags.map(|_| points(Field::PROTO, [TCP]))),
            (Field::KIND, fields.tcp_flags.map(|it| points(Field::KIND, it.bytes()))),
            (Field::TTL, fields.ttl.as_ref().map(|it| spans(Field::TTL, it))),
            (Field::DSCP, fields.dscp.as_ref().map(of_dscps)),
            (Field::SPORT, fields.sport.as_ref().map(|it| spans(Field::SPORT, it))),
            (Field::DPORT, fields.dport.as_ref().map(|it| spans(Field::DPORT, it))),
            (Field::VLAN, fields.vlan.as_ref().map(|it| spans(Field::VLAN, it))),
        ] {
            term = ranges.iter().fold(term, |term, ranges| term.with(field, ranges));
        }

        if let Some(List(ids)) = &fields.vni {
            let point = |id| u128::from(Vni::new(id).0);
            let ranges = ids.iter().map(|span| (point(span.first), point(span.last))).collect();
            term.narrow(axis::VNI as usize, &Arc::new(ranges));
        }

        if let Some(List(lengths)) = &fields.length {
            let ranges = lengths.iter().map(|span| (span.first.into(), span.last.into())).collect();
            term.narrow(axis::LENGTH as usize, &Arc::new(ranges));
        }

        let mut terms = match &fields.icmp_type {
            None => vec![term],
            Some(List(types)) => {
                Vec::from_iter([ICMP, ICMPV6].into_iter().zip(0..).map(|(proto, family)| {
                    let types = points(Field::KIND, types.iter().filter_map(|it| it.0[family]));
                    term.clone()
                        .with(Field::PROTO, &points(Field::PROTO, [proto]))
                        .with(Field::KIND, &types)
                }))
            }
        };
        // What is written and what is listed get a term each, so that no rule has a copy of a list.
        for (end, written, listed) in
            [(axis::SRC, &fields.src, src_list), (axis::DST, &fields.dst, dst_list)]
        {
            let written = written.as_ref().map(|nets| Addresses::of(&nets.0));
            let sets = Vec::from_iter(written.iter().chain(listed));
            if !sets.is_empty() {
                let each =
                    |term: Term| sets.iter().map(move |it| term.clone().with_addresses(end, it));
                terms = terms.into_iter().flat_map(each).collect();
            }
        }
        if let Some(nets) = &fields.addr {
            let addresses = Addresses::of(&nets.0);
            let ends = |term: &Term| {
                [axis::SRC, axis::DST].map(|end| term.clone().with_addresses(end, &addresses))
            };
            terms = terms.iter().flat_map(ends).collect();
        }
        if let Some(ports) = &fields.port {
            let ends = |term: &Term| {
                [Field::SPORT, Field::DPORT].map(|end| term.clone().with(end, &spans(end, ports)))
            };
            terms = terms.iter().flat_map(ends).collect();
        }
        terms.retain(|term| {
            term.is_satisfiable() && !(fields.reads_transport() && is_on(fields.fragment))
        });
        let (interfaces, meta) = (Interfaces(fields.interface.clone()), Meta::new(fields));
        let takes_unread = !passes && !is_on(fields.observe);
        Self { direction, interfaces, meta, terms, takes_unread }
    }

    /// These conditions, split into one set for each of their directions.
    pub fn each_way(&self) -> impl Iterator<Item = Self> {
        self.direction.each().map(Directions::from).map(|direction| {
            let traits = accepted_traits(&Fields::default(), direction);
            let terms =
                self.terms.iter().map(|term| term.clone().with(Field::TRAITS, &traits)).collect();
            let (interfaces, meta) = (self.interfaces.clone(), self.meta.clone());
            Self { direction, interfaces, meta, terms, ..*self }
        })
    }

    /// Whether some packet matches both.
    pub fn overlap(&self, other: &Self) -> bool {
        self.terms.iter().any(|ours| other.terms.iter().any(|theirs| ours.overlaps(theirs)))
            && self.interfaces.overlap(&other.interfaces)
            && self.meta.overlaps(&other.meta)
    }

    /// Whether every packet that matches `other` matches these too. It may answer `false` where
    /// that is hard to prove.
    pub fn cover(&self, other: &Self) -> bool {
        !other.terms.is_empty()
            && other.terms.iter().all(|theirs| self.terms.iter().any(|ours| ours.covers(theirs)))
            && self.interfaces.cover(&other.interfaces)
            && self.meta.covers(&other.meta)
    }
}

fn accepted_traits(fields: &Fields, direction: Directions) -> Arc<Ranges> {
    let accepted = (0..=Field::TRAITS.all_ones()).filter(|bits| {
        direction.includes(Direction::from_bit((bits & traits::EGRESS != 0).into()))
            && (bits & traits::OPENING_SYN != 0 || !is_on(fields.tcp_syn))
            && (bits & traits::LATER_FRAGMENT != 0 || !is_on(fields.fragment))
    });
    Arc::new(Ranges::of_points(accepted))
}

fn points(field: Field, values: impl IntoIterator<Item = u8>) -> Arc<Ranges> {
    Arc::new(Ranges::of_points(values.into_iter().map(|value| field.present(value.into()))))
}

fn spans<const MAX: u32>(field: Field, list: &List<Span<MAX>>) -> Arc<Ranges> {
    let point = |value: u32| u128::from(field.present(value.into()));
    Arc::new(list.0.iter().map(|span| (point(span.first), point(span.last))).collect())
}
