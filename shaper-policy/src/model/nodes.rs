//! What a network says about a pool, which the pool's own keys override.

use serde_json::{Map, Value as Json};

use crate::syntax::{quantity::Rate, values::Value};

#[derive(Clone, Debug)]
pub struct NodeKeys(Vec<(&'static str, Json)>);

impl NodeKeys {
    pub fn new(parent: Option<&String>, rates: [Option<Rate>; 2]) -> Self {
        let [download, upload] = rates.map(|rate| rate.map(|rate| rate.write()));
        let parent = parent.map(|name| Json::from(&**name));
        let keys = [("parent", parent), ("download", download), ("upload", upload)];
        Self(keys.into_iter().filter_map(|(key, value)| Some((key, value?))).collect())
    }

    /// The node's keys that apply to a pool that `has` some keys of its own. The pool's `rate`
    /// overrides both of the node's rates.
    pub fn beside(&self, has: impl Fn(&str) -> bool) -> Vec<(&'static str, Json)> {
        let counts = |key: &str| !has(key) && (key == "parent" || !has("rate"));
        self.0.iter().filter(|(key, _)| counts(key)).cloned().collect()
    }

    /// Removes from a pool's keys those that only repeat the node's values.
    pub fn leave_out_of(&self, keys: &mut Map<String, Json>) {
        for (key, value) in self.beside(|key| key == "rate" && keys.contains_key(key)) {
            if keys.get(key) == Some(&value) {
                keys.shift_remove(key);
            }
        }
    }
}
