//! The daemon's log, on stderr.

use tracing::Level;
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    fmt,
    prelude::*,
};

use crate::text::Printable;

pub fn start(verbose: bool, json: bool) {
    let level = if verbose { Level::DEBUG } else { Level::INFO };
    // The eBPF crate's name starts the same way. Libraries warn of things that do no harm.
    let targets = Targets::new().with_target("shaper", level).with_default(if verbose {
        Level::WARN
    } else {
        Level::ERROR
    });
    // The fleet says in its own words why a connection has failed.
    let targets = targets.with_target("lapin", LevelFilter::OFF);
    let lines =
        fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    let printable = fmt::format::debug_fn(|line, field, value| match field.name() {
        "message" => write!(line, "{}", Printable(&format!("{value:?}"))),
        _ => Ok(()),
    });
    let lines = if json {
        lines.json().flatten_event(true).boxed()
    } else {
        lines.without_time().fmt_fields(printable).boxed()
    };
    tracing_subscriber::registry().with(lines).with(targets).init();
}
