//! `shaper events`.

use std::{
    io::{Seek, Write},
    path::{Path, PathBuf},
    process::Command,
    sync::mpsc::{SyncSender, sync_channel},
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::PossibleValuesParser;
use nix::sys::memfd::{MFdFlags, memfd_create};
use shaper_engine::{report::events::Event, text::write_json};

use super::{global::Global, output::say};
use crate::api::client::block_on;

/// So many events wait for the program at most.
const BACKLOG: usize = 10_000;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only events of these kinds
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = PossibleValuesParser::new(Event::KINDS))]
    kind: Vec<String>,
    /// Run this program for each, one at a time, with the event's JSON on its standard input
    #[arg(long, value_name = "PROGRAM", value_parser = find_program)]
    exec: Option<PathBuf>,
}

fn find_program(name: &str) -> Result<PathBuf, String> {
    which::which(name)
        .map_err(|_| "it is no program that can be run; put arguments into a script".into())
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let runner = self.exec.map(start_runner);
        let ended = block_on(async {
            let mut events = global.client()?.events().await?;
            while let Some(event) = events.next().await? {
                if !self.kind.is_empty() && !self.kind.contains(&event.kind) {
                    // Some of them may have been of the kinds that are wanted.
                    if event.kind == "events_lost" {
                        say(format!("warning: {}", event.message));
                    }
                    continue;
                }
                global.report(&event, Event::to_string)?;
                if runner.as_ref().is_some_and(|(queue, _)| queue.try_send(event).is_err()) {
                    say(format!(
                        "warning: the program is {BACKLOG} events behind, and misses this one"
                    ));
                }
            }
            bail!(
                "the daemon has stopped, or has given up on a reader that took nothing: `shaper status` tells which"
            )
        });
        if let Some((queue, runner)) = runner {
            drop(queue);
            runner.join().ok();
        }
        ended
    }
}

/// On a thread of its own, since the daemon gives up on a reader that waits for a slow program.
fn start_runner(program: PathBuf) -> (SyncSender<Event>, JoinHandle<()>) {
    let (queue, events) = sync_channel::<Event>(BACKLOG);
    let runner = thread::spawn(move || {
        for event in events {
            if let Err(why) = run_for(&program, &event) {
                say(format!("warning: {}, for `{}`: {why:#}", program.display(), event.kind));
            }
        }
    });
    (queue, runner)
}

fn run_for(program: &Path, event: &Event) -> Result<()> {
    // Unlike a pipe, a file takes it whether or not the program reads it.
    let mut input = std::fs::File::from(memfd_create("event", MFdFlags::MFD_CLOEXEC)?);
    write_json(&mut input, event)?;
    input.write_all(b"\n").and_then(|()| input.rewind())?;
    let status = Command::new(program).stdin(input).status().context("it cannot be run")?;
    ensure!(status.success(), "it has ended with {status}");
    Ok(())
}
