//! What is wrong with a policy, all of it at once and each with its place.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
    Note,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub file: Option<PathBuf>,
    pub line: Option<usize>,
}

impl Place {
    pub const NOWHERE: Self = Self { file: None, line: None };

    pub fn new(file: &Path, line: Option<usize>) -> Self {
        Self { file: Some(file.into()), line }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.file.iter().try_for_each(|file| write!(f, "{}", file.display()))?;
        self.line.iter().try_for_each(|line| write!(f, ":{line}"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub severity: Severity,
    #[serde(flatten)]
    pub place: Place,
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.place.file.is_some() {
            write!(f, "{}: ", self.place)?;
        }
        let severity = match self.severity {
            Severity::Error => "error",
            Severity::Warning => "warning",
            Severity::Note => "note",
        };
        write!(f, "{severity}: {}", self.message)
    }
}

/// As an error, it means that a policy or a change was refused.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problems(pub Vec<Problem>);

impl Problems {
    /// A refusal that belongs to no file.
    pub fn of(message: impl Into<String>) -> Self {
        Self::at(Place::NOWHERE, message)
    }

    pub fn at(place: Place, message: impl Into<String>) -> Self {
        let mut problems = Self::default();
        problems.error(place, message);
        problems
    }

    pub fn error(&mut self, place: Place, message: impl Into<String>) {
        self.0.push(Problem { severity: Severity::Error, place, message: message.into() });
    }

    pub fn warn(&mut self, place: Place, message: impl Into<String>) {
        self.0.push(Problem { severity: Severity::Warning, place, message: message.into() });
    }

    pub fn note(&mut self, place: Place, message: impl Into<String>) {
        self.0.push(Problem { severity: Severity::Note, place, message: message.into() });
    }

    pub fn errors(&self) -> impl Iterator<Item = &Problem> {
        self.0.iter().filter(|problem| problem.severity == Severity::Error)
    }

    /// Gives `value` with the warnings and notes, unless there is an error.
    pub fn finish<T>(mut self, value: T) -> Result<(T, Self), Self> {
        self.0.sort_by(|a, b| a.place.cmp(&b.place));
        self.0.dedup();
        if self.errors().next().is_some() { Err(self) } else { Ok((value, self)) }
    }
}

impl fmt::Display for Problems {
    /// The first error, for where only one line fits.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut errors = self.errors();
        let Some(Problem { place, message, .. }) = errors.next() else { return Ok(()) };
        if place.file.is_some() {
            write!(f, "{place}: ")?;
        }
        match errors.count() {
            0 => write!(f, "{message}"),
            more => write!(f, "{message} (and {more} more)"),
        }
    }
}

impl std::error::Error for Problems {}

/// Offers the likeliest of `known` for a word that is none of them, or else lists some.
pub fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const ALIKE: f64 = 0.8;
    const MOST_LISTED: usize = 32;
    const LONGEST_COMPARED: usize = 64;
    let word: String = word.to_lowercase().chars().take(LONGEST_COMPARED).collect();
    let known: Vec<_> = known.into_iter().collect();
    let scored = known.iter().map(|name| (strsim::jaro_winkler(&word, &name.to_lowercase()), name));
    match scored.filter(|(score, _)| *score >= ALIKE).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, name)) => format!("did you mean `{name}`?"),
        None if known.is_empty() => "there are none".into(),
        None if known.len() > MOST_LISTED => {
            format!("there are {}, …", known[..MOST_LISTED].join(", "))
        }
        None => format!("choose from {}", known.join(", ")),
    }
}

/// Why a field cannot stay as it is.
pub type Fault = (&'static str, String);
