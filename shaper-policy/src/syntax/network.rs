//! Reads LibreQoS's `network.json`: nodes by name, each with a rate each way and with `children`.

use std::{
    collections::BTreeSet,
    fmt,
    path::{Path, PathBuf},
};

use foldhash::HashMap;
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;
use shaper_common::abi::side::Side;

use super::{
    files::{File, LineIndex, NOT_UTF8},
    problems::{Place, Problems},
    quantity::Rate,
    values::check_name,
};

const RATE_KEYS: [&str; 2] = ["downloadBandwidthMbps", "uploadBandwidthMbps"];
/// Each level reads the text below it once more. Pools nest less deeply, but virtual nodes are no pools.
const DEEPEST: usize = 32;
/// Bounds the memory that a file can take before the limit on pools refuses it.
const MOST_KEYS: usize = 1 << 16;

#[derive(Debug, Default)]
pub struct Network {
    pub path: PathBuf,
    /// Those that are not virtual, each ahead of its children.
    pub nodes: Vec<Node>,
    by_name: HashMap<String, Attachment>,
    by_id: HashMap<String, Attachment>,
}

#[derive(Debug)]
pub struct Node {
    pub name: String,
    pub parent: Option<usize>,
    /// Download and upload. One that is left out is the parent's.
    pub rates: [Option<Rate>; 2],
    pub line: usize,
}

/// The node whose pool takes the members of some node: that node itself or, if it is virtual, the
/// nearest real one above it.
type Attachment = Option<usize>;

impl Network {
    pub fn read(path: &Path, file: &File, problems: &mut Problems) -> Self {
        let mut reader = Reader {
            network: Self { path: path.into(), ..Self::default() },
            file,
            index: LineIndex::new(&file.text),
            lines: HashMap::default(),
            unused: BTreeSet::new(),
            problems,
        };
        match serde_json::from_str(&file.text) {
            Ok(roots) => reader.children(roots, None, 1),
            Err(error) => {
                let line = Some(error.line().max(1));
                reader.problems.error(Place::new(path, line), format!("this is no JSON: {error}"));
            }
        }
        if !reader.unused.is_empty() {
            let keys = Vec::from_iter(reader.unused).join(", ");
            reader.problems.note(Place::new(path, None), format!("keys not used: {keys}"));
        }
        reader.network
    }

    /// The pool for a circuit with this parent, which is `Some(None)` below virtual nodes only.
    pub fn pool_for(&self, id: &str, name: &str) -> Option<Option<&str>> {
        let attachment = self.by_id.get(id).or_else(|| self.by_name.get(name))?;
        Some(attachment.map(|node| self.nodes[node].name.as_str()))
    }
}

struct Reader<'a> {
    network: Network,
    file: &'a File,
    index: LineIndex,
    /// Of all nodes, by name.
    lines: HashMap<String, usize>,
    unused: BTreeSet<String>,
    problems: &'a mut Problems,
}

impl Reader<'_> {
    fn line_of(&self, value: &RawValue) -> usize {
        self.index.line_of(value.get().as_ptr().addr() - self.file.text.as_ptr().addr())
    }

    fn place_of(&self, value: &RawValue) -> Place {
        Place::new(&self.network.path, Some(self.line_of(value)))
    }

    fn children(&mut self, nodes: &RawValue, parent: Attachment, depth: usize) {
        let outcome = match serde_json::from_str(nodes.get()) {
            _ if depth > DEEPEST => Err(format!("nodes are nested over {DEEPEST} deep")),
            Ok(Entries(entries)) => Ok(entries),
            Err(_) => Err(format!(
                r#"expected up to {MOST_KEYS} nodes by name, as in {{"Site": {{"{}": 100, …}}}}"#,
                RATE_KEYS[0]
            )),
        };
        let entries = outcome.map_err(|why| self.problems.error(self.place_of(nodes), why));
        for (name, node) in entries.unwrap_or_default() {
            if self.lines.len() > MOST_KEYS || self.problems.are_too_many() {
                return;
            }
            if let Err(why) = self.node(&name, node, parent, depth) {
                self.problems.error(self.place_of(node), format!("node `{name}`: {why}"));
            }
        }
    }

    fn node(
        &mut self,
        name: &str,
        node: &RawValue,
        parent: Attachment,
        depth: usize,
    ) -> Result<(), String> {
        // The cells that name it are trimmed too.
        let (name, line) = (name.trim(), self.line_of(node));
        check_name(name)?;
        if self.file.has_garbled(name) {
            return Err(NOT_UTF8.into());
        }
        if let Some(other) = self.lines.insert(name.into(), line) {
            return Err(format!("the name is taken, on line {other}: rename one"));
        }
        if self.lines.len() > MOST_KEYS {
            return Err(format!("the nodes are over the limit of {MOST_KEYS}"));
        }
        let Entries(entries) = serde_json::from_str(node.get())
            .map_err(|_| format!("expected its keys in braces, such as `{}`", RATE_KEYS[0]))?;
        let (mut rates, mut is_virtual) = ([None; 2], false);
        let (mut children, mut id, mut alias) = (None, None, None);
        for (key, value) in entries.into_iter().filter(|(_, value)| value.get() != "null") {
            let text = || serde_json::from_str(value.get()).unwrap_or(value.get().to_owned());
            match key.as_str() {
                _ if RATE_KEYS.contains(&&*key) => {
                    rates[usize::from(key == RATE_KEYS[1])] = Some(value)
                }
                "children" => children = Some(value).filter(|it| it.get() != "[]"),
                "virtual" => {
                    let warning = |_| format!("virtual: `{}` is neither true nor false", text());
                    is_virtual |= text().parse::<bool>().map_err(warning)?;
                }
                "type" => is_virtual |= text().eq_ignore_ascii_case("virtual"),
                "id" => id = Some(text()).filter(|id| !id.is_empty()),
                "name" => alias = Some(text().trim().to_owned()).filter(|it| !it.is_empty()),
                _ if self.unused.len() < MOST_KEYS => drop(self.unused.insert(key)),
                _ => {}
            }
        }
        let mut attachment = parent;
        if !is_virtual {
            let rates = Side::BOTH.map(|side| self.rate(name, RATE_KEYS[side], rates[side], node));
            attachment = Some(self.network.nodes.len());
            self.network.nodes.push(Node { name: name.into(), parent, rates, line });
        }
        self.network.by_name.insert(name.into(), attachment);
        alias.map(|alias| self.network.by_name.entry(alias).or_insert(attachment));
        id.map(|id| self.network.by_id.entry(id).or_insert(attachment));
        children.inspect(|children| self.children(children, attachment, depth + 1));
        Ok(())
    }

    fn rate(
        &mut self,
        name: &str,
        key: &str,
        value: Option<&RawValue>,
        node: &RawValue,
    ) -> Option<Rate> {
        let place = self.place_of(value.unwrap_or(node));
        let text = value.map_or("0", |value| value.get().trim_matches('"').trim());
        let megabits = text.parse::<f64>().ok();
        if megabits == Some(0.0) {
            let warning = format!("node `{name}` has no {key} above 0, so it takes its parent's");
            self.problems.warn(place, warning);
            return None;
        }
        let rate = megabits.and_then(|megabits| format!("{:.0}bit", megabits * 1e6).parse().ok());
        if rate.is_none() {
            let advice = "write megabits a second up to 1000000, such as 100 or 2.5";
            self.problems.error(place, format!("node `{name}`: {key} is `{text}`: {advice}"));
        }
        rate
    }
}

/// An object's keys in order and with repeats, which a map would lose without a word.
struct Entries<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Entries<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            if self.0.len() == MOST_KEYS {
                return Err(serde::de::Error::custom("too many keys"));
            }
            self.0.push(entry);
        }
        Ok(self)
    }
}
