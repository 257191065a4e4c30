//! Patterns for the names of interfaces.

use std::str::FromStr;

use foldhash::HashSet;
use wildmatch::WildMatch;

/// An interface's name, in which `*` and `?` are wildcards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob(pub String);

impl Glob {
    /// Each change tries every pattern on every device, so this stops at the first byte that differs.
    pub fn matches(&self, name: &str) -> bool {
        let mut rests = (self.0.as_bytes(), name.as_bytes());
        loop {
            rests = match rests {
                ([b'*' | b'?', ..], _) => return WildMatch::new(&self.0).matches(name),
                ([a, ours @ ..], [b, theirs @ ..]) if *a == *b => (ours, theirs),
                (ours, theirs) => return ours.is_empty() && theirs.is_empty(),
            };
        }
    }

    pub fn is_literal(&self) -> bool {
        !self.0.contains(['*', '?'])
    }

    /// A name that it matches.
    pub fn example(&self) -> String {
        self.0.replace(['*', '?'], "0")
    }

    /// Whether every name that `other` matches is sure to match this too.
    pub fn covers(&self, other: &Self) -> bool {
        self == other
            || (self.matches(&other.0) && !(self.0.contains('?') && other.0.contains('*')))
    }

    /// A pattern for some of the names that both match, if there are any.
    pub fn shared_with(&self, other: &Self) -> Option<Self> {
        for (wide, narrow) in [(self, other), (other, self)] {
            if wide.covers(narrow) {
                return Some(narrow.clone());
            } else if narrow.is_literal() {
                return None;
            }
        }
        let [ours, theirs] = [self, other].map(|glob| {
            let mut pattern = Vec::from_iter(glob.0.chars());
            pattern.dedup_by(|a, b| (*a, *b) == ('*', '*'));
            pattern
        });
        shared(&ours, &theirs, &mut HashSet::default()).map(Self)
    }
}

/// `tried` remembers, by their lengths, the pairs of suffixes that have no name in common.
fn shared(a: &[char], b: &[char], tried: &mut HashSet<(usize, usize)>) -> Option<String> {
    if !tried.insert((a.len(), b.len())) {
        return None;
    }
    let mut then = |first: &[char], a, b| Some(String::from_iter(first) + &shared(a, b, tried)?);
    match (a, b) {
        ([], []) => Some(String::new()),
        (['*', a_rest @ ..], ['*', b_rest @ ..]) => {
            then(&['*'], a_rest, b).or_else(|| then(&['*'], a, b_rest))
        }
        (['*', rest @ ..], _) => then(&[], rest, b).or_else(|| then(b.get(..1)?, a, &b[1..])),
        (_, ['*', rest @ ..]) => then(&[], a, rest).or_else(|| then(a.get(..1)?, &a[1..], b)),
        (['?', a @ ..], [first, b @ ..]) | ([first, a @ ..], ['?', b @ ..]) => {
            then(&[*first], a, b)
        }
        ([first, a @ ..], [same, b @ ..]) if first == same => then(&[*first], a, b),
        _ => None,
    }
}

impl FromStr for Glob {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        /// The longest alternative name that Linux allows an interface.
        const LONGEST_NAME: usize = 127;
        if text.contains('[') {
            return Err(format!("`{text}`: the only wildcards are * and ?"));
        }
        let invalid =
            text.contains(|c: char| c.is_whitespace() || c.is_control() || "/:".contains(c));
        if invalid || text.is_empty() || text.replace('*', "").len() > LONGEST_NAME {
            return Err(format!("`{text}` cannot be an interface's name; `ip link` lists them"));
        }
        Ok(Self(text.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(letters: &str, longest: usize) -> Vec<String> {
        let longer = |words: &Vec<String>| {
            Some(
                words
                    .iter()
                    .flat_map(|it| letters.chars().map(move |c| format!("{it}{c}")))
                    .collect(),
            )
        };
        std::iter::successors(Some(vec![String::new()]), longer)
            .take(longest + 1)
            .flatten()
            .collect()
    }

    #[test]
    fn two_patterns_share_one_exactly_if_a_name_matches_both() {
        let (globs, names) =
            (Vec::from_iter(words("ab*?", 3).into_iter().map(Glob)), words("ab", 4));
        for (a, b) in globs.iter().flat_map(|a| globs.iter().map(move |b| (a, b))) {
            let matches_both = |name: &String| a.matches(name) && b.matches(name);
            match a.shared_with(b) {
                Some(shared) => assert!(matches_both(&shared.example()), "{a} {b}: {shared}"),
                None => assert!(!names.iter().any(matches_both), "{a} {b}"),
            }
        }
    }

    #[test]
    fn a_name_may_be_as_long_as_an_alternative_one() {
        assert_eq!([127, 128].map(|len| "a".repeat(len).parse::<Glob>().is_ok()), [true, false]);
    }
}
