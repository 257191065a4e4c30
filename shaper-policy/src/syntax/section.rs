//! One table of a policy file, with the line of each key.

use serde_json::Value as Json;

use super::{
    fields::Fields,
    problems::{Place, Problems, suggest},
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

    pub fn require<T: Value>(&self, key: &str, problems: &mut Problems) -> Option<T> {
        if !self.entries.iter().any(|entry| entry.0 == key) {
            problems.error(self.place.clone(), format!("this section needs `{key}`"));
        }
        self.get(key, problems)
    }

    pub fn name(&self, problems: &mut Problems) -> Option<String> {
        self.require("name", problems).map(|Name(name)| name)
    }

    pub fn allow_only(&self, keys: &[&str], problems: &mut Problems) {
        for (key, line, _) in self.entries.iter().filter(|it| !keys.contains(&it.0.as_str())) {
            problems.error_with(|| {
                let hint = suggest(key, keys.iter().copied());
                (self.at(*line), format!("unknown key `{key}`; {hint}"))
            });
        }
    }

    fn at(&self, line: usize) -> Place {
        Place { line: Some(line), ..self.place.clone() }
    }

    /// Every key but `own` as a rule field, and whether all of them could be read.
    pub fn fields(&self, own: &str, problems: &mut Problems) -> (Fields, bool) {
        let mut fields = Fields::default();
        let all_read = self.read_all(own, |key, json| fields.set(key, json), problems);
        (fields, all_read)
    }

    /// Hands every key but `own` to `set`, and tells whether that took them all.
    pub fn read_all(
        &self,
        own: &str,
        mut set: impl FnMut(&str, &Json) -> Result<(), String>,
        problems: &mut Problems,
    ) -> bool {
        let before = problems.error_count();
        for (key, line, json) in self.entries.iter().filter(|entry| entry.0 != own) {
            if let Err(why) = set(key, json) {
                problems.error(self.at(*line), why);
            }
        }
        problems.error_count() == before
    }
}
