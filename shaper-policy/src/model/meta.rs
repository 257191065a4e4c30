//! The conditions on a packet's metadata: its cgroup, systemd unit and firewall mark. The compiler
//! turns them into ranges, since those depend on the host and on the other rules.

use std::collections::BTreeSet;

use crate::syntax::{
    fields::Fields,
    meta::{CgroupPath, Mark, Unit, is_within},
    values::List,
};

/// A packet has to meet each condition that is there.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Meta {
    pub paths: Option<List<CgroupPath>>,
    pub units: Option<List<Unit>>,
    pub marks: Option<List<Mark>>,
}

impl Meta {
    pub fn new(fields: &Fields) -> Self {
        Self {
            paths: fields.cgroup.clone(),
            units: fields.unit.clone(),
            marks: fields.mark.clone(),
        }
    }

    pub fn asks_for_cgroup(&self) -> bool {
        self.paths.is_some() || self.units.is_some()
    }

    pub fn cgroup_names(&self) -> String {
        let paths = self.paths.iter().flat_map(|it| &it.0).map(|path| path.0.as_str());
        let units = self.units.iter().flat_map(|it| &it.0).map(|unit| unit.0.as_str());
        Vec::from_iter(paths.chain(units)).join(", ")
    }

    pub fn includes(&self, cgroup: &str) -> bool {
        accepts(&self.paths, |top| is_within(cgroup, &top.0))
            && accepts(&self.units, |unit| unit.owns(cgroup))
    }

    /// Whether a descendant of `cgroup` may match, although `cgroup` itself does not.
    pub fn leads_below(&self, cgroup: &str) -> bool {
        self.paths
            .iter()
            .flat_map(|it| &it.0)
            .any(|it| is_within(&it.0, cgroup) && !is_within(cgroup, &it.0))
            || (self.units.is_some() && Unit::may_lie_below(cgroup))
    }

    /// Whether these match every packet that `other` does. It may answer `false` where that is hard
    /// to prove.
    pub fn covers(&self, other: &Self) -> bool {
        cover(&self.paths, &other.paths, |ours, theirs| is_within(&theirs.0, &ours.0))
            && cover(&self.units, &other.units, Unit::eq)
            && cover(&self.marks, &other.marks, |ours, theirs| ours.covers(*theirs))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let nest = |a: &CgroupPath, b: &CgroupPath| is_within(&a.0, &b.0) || is_within(&b.0, &a.0);
        overlap(&self.paths, &other.paths, nest)
            && overlap(&self.units, &other.units, Unit::may_overlap)
            && overlap(&self.marks, &other.marks, |ours, theirs| ours.overlaps(*theirs))
    }
}

/// The different masks of the marks, in the order of their axes.
pub fn masks<'a>(conditions: impl Iterator<Item = &'a Meta>) -> Vec<u32> {
    let marks = conditions.flat_map(|it| &it.marks).flat_map(|list| &list.0);
    Vec::from_iter(BTreeSet::from_iter(marks.map(|mark| mark.mask)))
}

fn accepts<T>(condition: &Option<List<T>>, fits: impl FnMut(&T) -> bool) -> bool {
    condition.as_ref().is_none_or(|list| list.0.iter().any(fits))
}

fn cover<T>(ours: &Option<List<T>>, theirs: &Option<List<T>>, covers: fn(&T, &T) -> bool) -> bool {
    let is_covered = |theirs| accepts(ours, |ours| covers(ours, theirs));
    theirs.as_ref().map_or(ours.is_none(), |list| list.0.iter().all(is_covered))
}

fn overlap<T>(ours: &Option<List<T>>, theirs: &Option<List<T>>, meet: fn(&T, &T) -> bool) -> bool {
    accepts(ours, |ours| accepts(theirs, |theirs| meet(ours, theirs)))
}
