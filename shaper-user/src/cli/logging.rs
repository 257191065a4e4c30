//! The log, on stderr.

mod queue;

use std::io;

use shaper_engine::text::Printable;
use tracing::Level;
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    fmt::{self, writer::BoxMakeWriter},
    prelude::*,
};

use self::queue::Queue;
use super::global::Global;

/// When this is dropped, the last lines get a moment to be written.
pub struct Log(Option<Queue>);

/// A daemon's log never waits for its reader, and loses lines if that falls far behind.
pub fn start(usual: Level, &Global { verbose, json, .. }: &Global, is_daemon: bool) -> Log {
    let level = if verbose { Level::DEBUG } else { usual };
    // The eBPF crate's name starts the same way. Libraries warn of things that do no harm.
    let targets = Targets::new().with_target("shaper", level).with_default(if verbose {
        Level::WARN
    } else {
        Level::ERROR
    });
    // The fleet says in its own words why a connection has failed.
    let targets = targets.with_target("lapin", LevelFilter::OFF);
    let queue = is_daemon.then(|| Queue::start(io::stderr()));
    let writer = match queue.clone() {
        Some(queue) => BoxMakeWriter::new(move || queue.clone()),
        None => BoxMakeWriter::new(io::stderr),
    };
    let lines = fmt::layer().with_target(false).log_internal_errors(false);
    let printable = fmt::format::debug_fn(|line, field, value| match field.name() {
        "message" => write!(line, "{}", Printable(&format!("{value:?}"))),
        _ => Ok(()),
    });
    let lines = if json {
        lines.with_writer(JsonLines(writer)).json().flatten_event(true).boxed()
    } else {
        lines.with_writer(writer).without_time().fmt_fields(printable).boxed()
    };
    tracing_subscriber::registry().with(lines).with(targets).init();
    Log(queue)
}

impl Drop for Log {
    fn drop(&mut self) {
        self.0.iter().for_each(Queue::drain);
    }
}

/// Escapes what JSON itself lets through, and could drive a terminal.
struct JsonLines<W>(W);

impl<'a, W: fmt::MakeWriter<'a>> fmt::MakeWriter<'a> for JsonLines<W> {
    type Writer = JsonLines<W::Writer>;

    fn make_writer(&'a self) -> Self::Writer {
        JsonLines(self.0.make_writer())
    }
}

impl<W: io::Write> io::Write for JsonLines<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let escaped = shaper_engine::text::escape_json(&String::from_utf8_lossy(line)).into_owned();
        self.0.write_all(escaped.as_bytes()).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
