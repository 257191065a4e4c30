//! Finds subscribers by what people call them: a name, a circuit's name, a device's name or a MAC.

use std::{collections::BTreeSet, fmt::Write};

use shaper_common::abi::id::Id;

use super::{
    roster::Roster,
    subscribers::{Origin, Subscriber},
};
use crate::syntax::{mac, problems::first_few, ranges::extent, values::Net};

const MOST_CANDIDATES: usize = 10;

impl Subscriber {
    fn labels(&self) -> impl Iterator<Item = &str> {
        let devices = self.devices.iter().map(|it| &**it);
        [self.name.as_str()].into_iter().chain(self.circuit.as_deref()).chain(devices)
    }
}

impl Roster {
    /// The indices of those that have the whole of `text` as a label. Letter case counts only if
    /// that tells them apart.
    pub fn called(&self, text: &str) -> Vec<usize> {
        let (name, mac) = (text.trim().to_lowercase(), mac::spelled_out(text));
        let mut found = self.with_label(|label| label == name || *label == *mac);
        let is_exact = |index: &usize| self.subscribers[*index].labels().any(|it| it == text);
        if found.iter().any(is_exact) {
            found.retain(is_exact);
        }
        found
    }

    /// Those with an address within `text`, or with a label that contains it in any letter case.
    pub fn search(&self, text: &str) -> Vec<usize> {
        if let Some(Net(net)) = Net::parse(text) {
            let (family, range) = extent(net);
            let owners = self.owners_within(family, range).filter(|it| self.is_listed(*it));
            return BTreeSet::from_iter(owners).into_iter().collect();
        }
        let (part, bytes) = (text.trim().to_lowercase(), mac::part_spelled_out(text));
        self.with_label(|label| {
            label.contains(&part) || bytes.as_ref().is_some_and(|it| label.contains(it))
        })
    }

    /// Those with an address whose text contains `part`, as while somebody types one.
    pub fn with_address_part(&self, part: &str) -> Vec<usize> {
        let part = part.trim().to_lowercase();
        let is_of = |it: char| it.is_ascii_hexdigit() || ".:".contains(it);
        if !part.contains(['.', ':']) || !part.chars().all(is_of) {
            return Vec::new();
        }
        let (is_v4, mut text) = (part.contains('.'), String::new());
        let mut fits = |Net(net): &Net| {
            text.clear();
            net.addr().is_ipv4() == is_v4
                && write!(text, "{}", net.addr()).is_ok()
                && text.contains(&part)
        };
        self.listed().filter(|it| self.subscribers[*it].addresses.iter().any(&mut fits)).collect()
    }

    /// A hint for a name that no subscriber has whole.
    pub fn candidates(&self, text: &str) -> Option<String> {
        let found = if text.trim().is_empty() { Vec::new() } else { self.search(text) };
        (!found.is_empty()).then(|| format!("did you mean {}?", self.list(&found)))
    }

    /// Names the first few.
    pub fn list(&self, indices: &[usize]) -> String {
        let named = |index: &usize| match &*self.subscribers[*index] {
            Subscriber { name, circuit: Some(circuit), .. } => format!("`{name}` ({circuit})"),
            Subscriber { name, .. } => format!("`{name}`"),
        };
        first_few(indices, MOST_CANDIDATES, named).unwrap_or_default()
    }

    pub fn circuit_of(&self, id: Id) -> Option<String> {
        self.subscribers[self.index_of_id(id)?].circuit.clone()
    }

    fn is_listed(&self, index: usize) -> bool {
        self.subscribers[index].origin != Origin::Unlisted
    }

    fn listed(&self) -> impl Iterator<Item = usize> {
        (0..self.subscribers.len()).filter(|it| self.is_listed(*it))
    }

    /// `fits` gets each label in lower case.
    fn with_label(&self, fits: impl Fn(&str) -> bool) -> Vec<usize> {
        let has_one =
            |index: &usize| self.subscribers[*index].labels().any(|it| fits(&it.to_lowercase()));
        self.listed().filter(has_one).collect()
    }
}
