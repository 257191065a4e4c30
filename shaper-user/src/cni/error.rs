//! Warnings, and failures with the numbers that the specification gives them.

use std::{
    fmt::Display,
    io::{self, Write},
};

use shaper_engine::text::Printable;
use shaper_policy::syntax::problems::Problems;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    IncompatibleVersion = 1,
    UnsupportedField = 2,
    UnknownContainer = 3,
    InvalidEnvironment = 4,
    Io = 5,
    Undecodable = 6,
    InvalidConfig = 7,
    TryAgainLater = 11,
    NotAvailable = 50,
    /// From 100 on, the numbers are a plugin's own.
    NotAsConfigured = 100,
}

#[derive(Debug)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

impl Code {
    pub fn because(self, cause: impl Display) -> Error {
        Error { code: self, message: format!("{cause:#}") }
    }
}

pub trait OrCode<T> {
    fn or_code(self, code: Code) -> Result<T, Error>;
}

impl<T, E: Display> OrCode<T> for Result<T, E> {
    fn or_code(self, code: Code) -> Result<T, Error> {
        self.map_err(|cause| code.because(cause))
    }
}

/// For a request to the daemon: unless that has found fault with it, a later one may succeed.
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        (if error.is::<Problems>() { Code::InvalidConfig } else { Code::TryAgainLater })
            .because(error)
    }
}

/// Runtimes pass stderr on to their own log.
pub fn warn(message: &str) {
    writeln!(io::stderr(), "shaper: warning: {}", Printable(message)).ok();
}
