//! What is wrong with a policy, all of it at once and each with its place.

use std::{
    fmt,
    panic::Location,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

const MOST_ERRORS: usize = 100;
const MOST_WARNINGS: usize = 1000;
/// Beyond this many warnings of one kind, the first stands for all.
const MOST_ALIKE: usize = 10;
const ENOUGH_TO_GIVE_UP: usize = 200_000;

crate::words! {
    Severity { Error = "error", Warning = "warning", Note = "note" }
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
    /// On the last of its severity: how many more were found, and are left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub more: Option<usize>,
    /// How many further warnings of its kind this one stands for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alike: Option<usize>,
    #[serde(skip)]
    kind: Kind,
}

/// Warnings are of one kind if the same line of code has raised them. Errors and notes have none.
type Kind = Option<&'static Location<'static>>;

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.place.file.is_some() {
            write!(f, "{}: ", self.place)?;
        }
        let severity = self.severity;
        write!(f, "{severity}: {}", self.message)?;
        self.alike.iter().try_for_each(|alike| write!(f, " (and {alike} more like it)"))?;
        self.more.iter().try_for_each(|more| write!(f, " (and {more} more {severity}s)"))
    }
}

/// How many problems of one severity have been found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Tally {
    kept: usize,
    left_out: usize,
}

/// Returns early with one error that belongs to no file, as `anyhow::bail!` does.
#[macro_export]
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::syntax::problems::Problems::of(format!($($message)*)).into())
    };
}

/// Errors, warnings and notes. Returned as an `Err`, it means that a policy or a change was
/// refused.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Problems(pub Vec<Problem>, #[serde(skip)] [Tally; 3]);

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
        self.error_with(|| (place, message.into()));
    }

    #[track_caller]
    pub fn warn(&mut self, place: Place, message: impl Into<String>) {
        self.warn_with(|| (place, message.into()));
    }

    pub fn note(&mut self, place: Place, message: impl Into<String>) {
        self.add(Severity::Note, None, None, || (place, message.into()));
    }

    /// For an error that may come by the million. Once there are enough, it is only counted.
    pub fn error_with(&mut self, describe: impl FnOnce() -> (Place, String)) {
        self.add(Severity::Error, None, None, describe);
    }

    #[track_caller]
    pub fn warn_with(&mut self, describe: impl FnOnce() -> (Place, String)) {
        self.add(Severity::Warning, Some(Location::caller()), None, describe);
    }

    fn add(
        &mut self,
        severity: Severity,
        kind: Kind,
        alike: Option<usize>,
        describe: impl FnOnce() -> (Place, String),
    ) {
        if kind.is_some() && self.fold_into_first(kind, 1 + alike.unwrap_or(0)) {
            return;
        }
        let most = if severity == Severity::Error { MOST_ERRORS } else { MOST_WARNINGS };
        let tally = &mut self.1[severity as usize];
        if tally.kept == most {
            tally.left_out += 1;
        } else {
            tally.kept += 1;
            let (place, message) = describe();
            self.0.push(Problem {
                severity,
                place,
                message: shortened(message),
                more: None,
                alike,
                kind,
            });
        }
    }

    /// Counts `new` warnings on the first of their kind, if that makes too many to list.
    fn fold_into_first(&mut self, kind: Kind, new: usize) -> bool {
        let Some(first) = self.0.iter().position(|it| it.kind == kind) else { return false };
        let same = self.0[first..].iter().filter(|it| it.kind == kind);
        let all = new + same.map(|it| 1 + it.alike.unwrap_or(0)).sum::<usize>();
        if all > MOST_ALIKE {
            self.0[first].alike = Some(all - 1);
            let folded = self.0.extract_if(first + 1.., |it| it.kind == kind).count();
            self.1[Severity::Warning as usize].kept -= folded;
        }
        all > MOST_ALIKE
    }

    pub fn absorb(&mut self, other: Self) {
        for Problem { severity, place, message, alike, kind, .. } in other.0 {
            self.add(severity, kind, alike, || (place, message));
        }
        self.1.iter_mut().zip(other.1).for_each(|(ours, theirs)| ours.left_out += theirs.left_out);
    }

    /// The number of errors, including those that were only counted.
    pub fn error_count(&self) -> usize {
        let Tally { kept, left_out } = self.1[Severity::Error as usize];
        kept + left_out
    }

    /// Whether a reader should stop looking for errors. If so, a note says that it has.
    pub fn are_too_many(&mut self) -> bool {
        const GAVE_UP: &str = "there were too many errors to read on";
        let are_too_many = self.error_count() >= ENOUGH_TO_GIVE_UP;
        if are_too_many && !self.0.iter().any(|problem| problem.message == GAVE_UP) {
            self.note(Place::NOWHERE, GAVE_UP);
        }
        are_too_many
    }

    /// In the order of their places, with the counts of those that are left out.
    pub fn sorted(mut self) -> Self {
        self.0.sort_by(|a, b| a.place.cmp(&b.place));
        self.0.dedup();
        let mut left_out = self.1.map(|tally| Some(tally.left_out).filter(|count| *count > 0));
        for problem in self.0.iter_mut().rev() {
            problem.more = left_out[problem.severity as usize].take();
        }
        self
    }

    /// Gives `value` with the warnings and notes, unless there is an error.
    pub fn finish<T>(self, value: T) -> Result<(T, Self), Self> {
        if self.error_count() > 0 { Err(self.sorted()) } else { Ok((value, self.sorted())) }
    }
}

/// Cuts the middle out of a long message, which may quote any amount of input. The subject is at
/// its start, and the advice at its end.
fn shortened(message: String) -> String {
    const HALF: usize = 500;
    if message.len() <= 3 * HALF {
        return message;
    }
    let [head, tail] = [HALF, message.len() - HALF].map(|at| message.floor_char_boundary(at));
    format!("{}…{}", &message[..head], &message[tail..])
}

impl fmt::Display for Problems {
    /// The first error, for where only one line fits.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let errors = self.0.iter().filter(|problem| problem.severity == Severity::Error);
        let count: usize = errors.clone().map(|it| 1 + it.more.unwrap_or_default()).sum();
        let Some(Problem { place, message, .. }) = errors.clone().next() else { return Ok(()) };
        if place.file.is_some() {
            write!(f, "{place}: ")?;
        }
        match count - 1 {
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
    let word: String = word.chars().take(LONGEST_COMPARED).flat_map(char::to_lowercase).collect();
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

/// Returns early with a [`Fault`] of the field `$key`.
macro_rules! fault {
    ($key:expr, $($message:tt)*) => {
        return Err(($key, format!($($message)*)))
    };
}

pub(crate) use fault;

/// Names the first `most` of some items, and counts the rest. `None` if there are none.
pub fn first_few<T>(
    items: impl IntoIterator<Item = T>,
    most: usize,
    name: impl Fn(T) -> String,
) -> Option<String> {
    let mut items = items.into_iter().fuse();
    let mut names = Vec::from_iter(items.by_ref().take(most).map(name));
    if let more @ 1.. = items.count() {
        names.push(format!("and {more} more"));
    }
    (!names.is_empty()).then(|| names.join(", "))
}
