//! One table of a policy file, with the line of each key.

use serde_json::Value as Json;

use super::{
    problems::{Place, Problems},
    values::{Name, Value},
};

pub struct Section {
    pub place: Place,
    /// Key, line and value.
    pub entries: Vec<(String, usize, Json)>,
}

impl Section {
    pub fn place_of(&self, key: &str) -> Place {
        let line = self.entries.iter().find(|entry| entry.0 == key).map(|entry| entry.1);
        Place { line: line.or(self.place.line), ..self.place.clone() }
    }

    pub fn get<T: Value>(&self, key: &str, problems: &mut Problems) -> Option<T> {
        let (_, _, json) = self.entries.iter().find(|entry| entry.0 == key)?;
        T::read(json)
            .map_err(|why| problems.error(self.place_of(key), format!("{key}: {why}")))
            .ok()
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.iter().any(|entry| entry.0 == key)
    }

    /// Reports `key` if it is missing.
    pub fn require(&self, key: &str, problems: &mut Problems) {
        if !self.has(key) {
            problems.error(self.place.clone(), format!("this section needs `{key}`"));
        }
    }

    pub fn name(&self, problems: &mut Problems) -> Option<String> {
        self.require("name", problems);
        self.get("name", problems).map(|Name(name)| name)
    }

    /// Hands each key to `set`, and tells whether that took them all.
    pub fn read(
        &self,
        mut set: impl FnMut(&str, &Json) -> Result<(), String>,
        problems: &mut Problems,
    ) -> bool {
        let before = problems.error_count();
        for (key, line, json) in &self.entries {
            if let Err(why) = set(key, json) {
                problems.error(Place { line: Some(*line), ..self.place.clone() }, why);
            }
        }
        problems.error_count() == before
    }

    /// The same for each key but `name`.
    pub fn read_named(
        &self,
        mut set: impl FnMut(&str, &Json) -> Result<(), String>,
        problems: &mut Problems,
    ) -> bool {
        self.read(|key, json| if key == "name" { Ok(()) } else { set(key, json) }, problems)
    }
}
