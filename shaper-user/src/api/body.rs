//! Reads the body of a request at a cost that follows its size.
//!
//! A JSON value takes some fifty times the memory of the shortest text for it, so a first pass that
//! builds nothing bounds all but the texts of files.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, IgnoredAny, MapAccess, Visitor},
};
use serde_json::value::RawValue;
use shaper_policy::{
    model::limits::{MAX_RULES, MAX_SUBSCRIBER_FILES},
    refuse,
    syntax::problems::Problems,
};

const MOST_BYTES_OF_FIELDS: usize = 4_000_000;
/// A rule names at most two lists.
const MOST_FILES: usize = 2 * MAX_RULES + MAX_SUBSCRIBER_FILES;

#[derive(Deserialize)]
struct Texts<'a> {
    #[serde(borrow)]
    text: Option<&'a RawValue>,
    #[serde(borrow)]
    files: Option<&'a RawValue>,
}

pub fn malformed(error: serde_json::Error) -> Problems {
    Problems::of(format!("the body is not the JSON that this route takes: {error}"))
}

/// Whatever the content type says: curl's default is not JSON.
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Problems> {
    let Texts { text, files } = serde_json::from_slice(body).map_err(malformed)?;
    let text = text.filter(|text| text.get().starts_with('"'));
    let bytes_of_texts: usize = text.iter().chain(&files).map(|raw| raw.get().len()).sum();
    if body.len() - bytes_of_texts > MOST_BYTES_OF_FIELDS {
        refuse!(
            "the fields are over the limit of 4 MB: put a long list in a file, and name it in `src_file` or `dst_file`"
        );
    }
    let count =
        files.map(|raw| raw.deserialize_map(CountEntries)).transpose().map_err(malformed)?;
    if count > Some(MOST_FILES) {
        refuse!("the body has over {MOST_FILES} files");
    }
    serde_json::from_slice(body).map_err(malformed)
}

struct CountEntries;

impl<'de> Visitor<'de> for CountEntries {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("texts by their paths")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<usize, A::Error> {
        let mut count = 0;
        while map.next_entry::<IgnoredAny, IgnoredAny>()?.is_some() {
            count += 1;
        }
        Ok(count)
    }
}
