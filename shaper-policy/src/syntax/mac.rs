//! MAC addresses and the names of devices, by which a subscriber can be found.

use serde_json::{Value as Json, json};

use super::values::{Name, Value};

const DIGITS: usize = 12;

/// A MAC in any of the usual spellings becomes `00:1b:44:11:3a:b7`. Other text stays as it is.
pub fn spelled_out(text: &str) -> Box<str> {
    match digits_of(text).filter(|digits| digits.len() == DIGITS) {
        Some(digits) => with_colons(&digits).into(),
        None => text.into(),
    }
}

/// The same for some whole bytes of one, as people read them out.
pub fn part_spelled_out(text: &str) -> Option<String> {
    digits_of(text)
        .filter(|it| it.len() >= DIGITS / 2 && it.len() % 2 == 0)
        .map(|it| with_colons(&it))
}

fn digits_of(text: &str) -> Option<String> {
    let digits = text.trim().replace([':', '-', '.'], "").to_ascii_lowercase();
    digits.bytes().all(|it| it.is_ascii_hexdigit()).then_some(digits)
}

fn with_colons(digits: &str) -> String {
    Vec::from_iter((0..digits.len()).step_by(2).map(|at| &digits[at..at + 2])).join(":")
}

/// Names may have spaces and commas, so one text is one device.
#[derive(Clone)]
pub struct Devices(pub Box<[Box<str>]>);

impl Value for Devices {
    fn read(json: &Json) -> Result<Self, String> {
        let all = json.as_array().map_or(std::slice::from_ref(json), Vec::as_slice);
        all.iter().map(|it| Ok(spelled_out(&Name::read(it)?.0))).collect::<Result<_, _>>().map(Self)
    }

    fn write(&self) -> Json {
        json!(self.0)
    }
}
