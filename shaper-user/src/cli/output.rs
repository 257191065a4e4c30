//! Prints reports as tables or as JSON, and failures as messages.

use std::{
    fmt::{self, Display},
    io::{self, Write},
};

use anyhow::Result;
use comfy_table::{CellAlignment, ColumnConstraint, presets};
use serde::Serialize;
use shaper_engine::{
    report::Count,
    text::{Printable, escape_json, grouped, scaled},
};
use shaper_policy::syntax::problems::Problems;

use super::Global;
use crate::api::Failure;

const MOST_PROBLEMS_SHOWN: usize = 200;

/// Whoever read stdout has seen enough, as `head` does.
#[derive(Debug)]
pub struct ReaderGone;

impl Display for ReaderGone {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("stdout is closed")
    }
}

/// A failure that the command has reported in full.
#[derive(Debug)]
pub struct Reported;

impl Display for Reported {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the command failed")
    }
}

impl std::error::Error for Reported {}

pub fn is_terminal() -> bool {
    io::IsTerminal::is_terminal(&io::stdout())
}

pub fn print(text: impl Display) -> Result<()> {
    print_bytes(format!("{text}\n").as_bytes())
}

pub fn print_bytes(bytes: &[u8]) -> Result<()> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::msg(ReaderGone))
        }
        written => anyhow::Context::context(written, "cannot write to stdout"),
    }
}

pub fn say(message: impl Display) {
    writeln!(io::stderr(), "{}", Printable(&message.to_string())).ok();
}

pub fn say_all(problems: &Problems) {
    let mut problems = Vec::from_iter(&problems.0);
    if problems.len() > MOST_PROBLEMS_SHOWN {
        problems.sort_by_key(|problem| problem.severity as u8);
    }
    problems.iter().take(MOST_PROBLEMS_SHOWN).for_each(say);
    if let Some(more @ 1..) = problems.len().checked_sub(MOST_PROBLEMS_SHOWN) {
        say(format!("and {more} more, which --json lists"));
    }
}

impl Global {
    pub fn report<T: Serialize>(&self, report: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        print(if self.json {
            escape_json(&serde_json::to_string(report)?).into_owned()
        } else {
            text(report).trim_end().to_owned()
        })
    }

    pub fn failure(&self, error: &anyhow::Error) {
        match error.downcast_ref() {
            Some(problems) => {
                let contexts = error.chain().take_while(|it| !it.is::<Problems>());
                contexts.for_each(|context| say(format!("error: {context}")));
                say_all(problems)
            }
            None => say(format!("error: {error:#}")),
        }
        if self.json {
            self.report(&Failure::from(error), |_| String::new()).ok();
        }
    }
}

/// Columns with no rules between them.
pub struct Table(comfy_table::Table);

impl Table {
    /// A heading that starts with `>` is that of a column of numbers. One that starts with `?` shows only if
    /// some row has something there.
    pub fn new<'a>(headings: impl IntoIterator<Item = &'a str>) -> Self {
        let headings = Vec::from_iter(headings);
        let mut table = comfy_table::Table::new();
        table
            .load_style(presets::NOTHING)
            .set_header(headings.iter().map(|it| it.trim_start_matches(['?', '>'])));
        for (column, heading) in table.column_iter_mut().zip(headings) {
            column.set_padding((0, 2));
            if heading.starts_with('?') {
                column.set_constraint(ColumnConstraint::Hidden);
            }
            if heading.trim_start_matches('?').starts_with('>') {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        Self(table)
    }

    /// A whole table, with a row for each item.
    pub fn of<'a>(
        headings: impl IntoIterator<Item = &'a str>,
        rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
    ) -> String {
        let mut table = Self::new(headings);
        rows.into_iter().for_each(|row| table.row(row));
        table.to_string()
    }

    /// A row whose cells are of any type.
    pub fn add(&mut self, cells: &[&dyn Display]) {
        self.row(cells.iter().map(ToString::to_string));
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let cells = Vec::from_iter(cells.into_iter().map(|cell| Printable(&cell).to_string()));
        for (column, _) in self.0.column_iter_mut().zip(&cells).filter(|it| !it.1.is_empty()) {
            column.remove_constraint();
        }
        self.0.add_row(cells);
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.0.trim_fmt())
    }
}

/// Says how many rows a table leaves out, if any.
pub fn and_more(table: String, more: usize) -> String {
    if more == 0 { table } else { format!("{table}and {} more", grouped(more as u64)) }
}

/// The cells under a pair of headings for packets and bytes.
pub fn cells(count: Count) -> [String; 2] {
    [grouped(count.packets), scaled(count.bytes as f64, "B")]
}

/// One line for each, safe for a terminal.
pub fn lines(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| format!("{}\n", Printable(&line))).collect()
}
