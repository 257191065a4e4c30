//! Splits a policy file into its sections.

use std::path::Path;

use foldhash::HashMap;
use serde_json::Value as Json;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    files::{File, LineIndex, NOT_UTF8},
    pieces::{Piece, Pieces, TooLong},
    problems::{Place, Problems, suggest},
    section::Section,
};

/// The version of the file format, which a file may state.
const FORMAT_VERSION: u64 = 1;
/// Eight for each subscriber that there may be.
const MOST_KEYS: usize = 4_000_000;

/// The name of a kind of section, and how many of them a policy may have.
pub type Kind = (&'static str, usize);

/// By kind, whether they were written with single or double brackets.
#[derive(Default)]
pub struct Sections(HashMap<&'static str, Vec<Section>>);

impl Sections {
    /// Gives `None` after an error that would make further ones mislead.
    pub fn read(path: &Path, file: &File, kinds: &[Kind], problems: &mut Problems) -> Option<Self> {
        let lines = LineIndex::new(&file.text);
        let mut reader =
            Reader { path, file, lines, kinds, problems, sections: Self::default(), keys: 0 };
        let mut is_sound = true;
        for piece in Pieces::of(&file.text) {
            let piece = piece.map_err(|TooLong(offset)| {
                let advice = "this section is too long to read: a list holds whole numbers, \
                    or text in quotes, with commas between them";
                reader.problems.error(reader.place(offset), advice);
            });
            let piece = piece.ok()?;
            let (root, errors) = DeTable::parse_recoverable(&piece.text);
            reader.report(&errors, &piece);
            is_sound &= errors.is_empty();
            if is_sound {
                reader.gather(root.get_ref(), &piece)?;
            }
            if reader.problems.are_too_many() {
                return None;
            }
        }
        is_sound.then_some(reader.sections)
    }

    pub fn has(&self, kind: &str) -> bool {
        self.0.contains_key(kind)
    }

    pub fn take(&mut self, kind: &str) -> Vec<Section> {
        self.0.remove(kind).unwrap_or_default()
    }
}

struct Reader<'a> {
    path: &'a Path,
    file: &'a File,
    lines: LineIndex,
    kinds: &'a [Kind],
    problems: &'a mut Problems,
    sections: Sections,
    keys: usize,
}

impl Reader<'_> {
    fn place(&self, offset: usize) -> Place {
        Place::new(self.path, Some(self.lines.line_of(offset)))
    }

    fn line_of<T>(&self, item: &Spanned<T>, piece: &Piece) -> usize {
        self.lines.line_of(piece.offset_in_file(item.span().start))
    }

    /// Reports the first syntax error of each line.
    fn report(&mut self, errors: &[toml::de::Error], piece: &Piece) {
        let mut last = None;
        for error in errors {
            let offset = piece.offset_in_file(error.span().unwrap_or_default().start);
            let line = self.lines.line_of(offset);
            if last.replace(line) != Some(line) {
                self.problems.error_with(|| {
                    let advice = advice(error.message(), &self.file.text, offset);
                    (Place::new(self.path, Some(line)), format!("{}{advice}", error.message()))
                });
            }
        }
    }

    fn gather(&mut self, root: &DeTable, piece: &Piece) -> Option<()> {
        for (key, value) in root {
            let place = Place::new(self.path, Some(self.line_of(key, piece)));
            let key: &str = key.get_ref();
            match self.kinds.iter().find(|kind| kind.0 == key) {
                Some(kind) if self.sections.has(key) && !value.get_ref().is_array() => {
                    self.problems.error(place, format!("duplicate key `{}`", kind.0));
                }
                Some(kind) => self.add(*kind, value, piece)?,
                None if key != "version" => self.problems.error_with(|| {
                    let known = self.kinds.iter().map(|kind| kind.0).chain(["version"]);
                    (place, format!("unknown key `{key}`; {}", suggest(key, known)))
                }),
                None if json(value, piece) == FORMAT_VERSION => {}
                None => {
                    let version = json(value, piece);
                    let advice = format!(
                        "this shaper reads policies of version {FORMAT_VERSION}, not {version}: upgrade it"
                    );
                    self.problems.error(place, advice);
                    return None;
                }
            }
        }
        Some(())
    }

    fn add(&mut self, (key, most): Kind, value: &Spanned<DeValue>, piece: &Piece) -> Option<()> {
        for value in value.get_ref().as_array().map_or(std::slice::from_ref(value), |array| array) {
            let place = Place::new(self.path, Some(self.line_of(value, piece)));
            let Some(table) = value.get_ref().as_table() else {
                self.problems
                    .error(place, format!("`{key}` is a section: start it with [[{key}]]"));
                continue;
            };
            let entries = Vec::from_iter(table.iter().map(|(key, value)| {
                (key.get_ref().to_string(), self.line_of(key, piece), json(value, piece))
            }));
            for (_, line, json) in &entries {
                if json.as_str().is_some_and(|text| self.file.has_garbled(text)) {
                    self.problems.error(Place::new(self.path, Some(*line)), NOT_UTF8);
                }
            }
            self.keys += entries.len();
            let sections = self.sections.0.entry(key).or_default();
            let excess = if sections.len() == most {
                format!("this [[{key}]] section is over the limit of {most}")
            } else if self.keys > MOST_KEYS {
                format!("the policy's keys are over the limit of {MOST_KEYS}")
            } else {
                sections.push(Section { place, entries });
                continue;
            };
            self.problems.error(place, excess);
            return None;
        }
        Some(())
    }
}

fn json(value: &Spanned<DeValue>, piece: &Piece) -> Json {
    if let Some(run) = piece.runs.get(&piece.offset_in_file(value.span().start)) {
        return run.as_str().into();
    }
    match value.get_ref() {
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Integer(integer) => i64::from_str_radix(integer.as_str(), integer.radix())
            .map_or_else(|_| integer.as_str().into(), Json::from),
        DeValue::Float(float) => float.as_str().into(),
        DeValue::Boolean(switch) => (*switch).into(),
        DeValue::Datetime(time) => time.to_string().into(),
        DeValue::Array(values) => values.iter().map(|value| json(value, piece)).collect(),
        DeValue::Table(table) => {
            table.iter().map(|(key, value)| (key.get_ref().as_ref(), json(value, piece))).collect()
        }
    }
}

/// Advice for the usual causes of a syntax error at `offset`.
fn advice(complaint: &str, text: &str, offset: usize) -> String {
    const LOOKALIKES: [char; 7] = ['\u{a0}', '\u{202f}', '\u{200b}', '‘', '’', '“', '”'];
    const FARTHEST: usize = 200;
    let (before, after) = text.split_at_checked(offset).unwrap_or_default();
    let before = before.chars().rev().take(FARTHEST).take_while(|it| *it != '\n');
    let after = after.chars().take(FARTHEST).take_while(|it| *it != '\n');
    if let Some(lookalike) = before.chain(after).find(|it| LOOKALIKES.contains(it)) {
        format!("; this line has U+{:04X}: type plain spaces and quotes", u32::from(lookalike))
    } else if ["number", "quoted", "float"].iter().any(|word| complaint.contains(word)) {
        r#"; text goes in quotes, as in rate = "10mbit""#.into()
    } else {
        String::new()
    }
}
