//! The command line. Data goes to stdout and messages to stderr.

mod attacks;
mod ban;
mod change;
mod demo;
mod doctor;
mod events;
mod explain;
mod flags;
#[cfg(feature = "fleet")]
mod fleet;
mod flows;
mod global;
mod inject;
mod logging;
mod output;
mod quota;
mod run;
mod show;
mod simulate;
mod stats;
mod status;
mod subscriber;
mod top;
mod total;
mod tree;
mod usage;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use self::{
    global::Global,
    output::{Reported, is_terminal},
};
use crate::{host, policy::syntax::problems::Problems};

const EXAMPLES: &str = "\
Examples:
  shaper run eth0 --rate 10mbit    limit each incoming flow, until Ctrl-C
  shaper set default --rate 5mbit  change that while it runs
  shaper stats --watch             see what passes and what is dropped
  shaper run eth0 --download 95mbit --upload 19mbit
                                   share a home link fairly, with short queues

Exit status: 0 done, 1 failed, 2 bad usage or policy.";

/// Limits traffic inside the kernel, with a leaky bucket for each flow
#[derive(Parser)]
#[command(name = "shaper", version, after_help = EXAMPLES, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Global options")]
    global: Global,
}

#[derive(Subcommand)]
enum Command {
    /// Start limiting, with one rule from flags or with a policy file
    Run(run::Run),
    #[command(flatten)]
    Change(change::Change),
    /// Add, remove and list subscribers
    #[command(subcommand)]
    Subscriber(subscriber::Command),
    /// Find all that is wrong with a policy file
    Check { file: PathBuf },
    /// Print the running policy as TOML
    Config,
    /// Show what is in force, and where
    Status,
    /// Show what was passed and dropped
    Stats(stats::Arguments),
    /// Show the heaviest flows and their buckets
    Flows(flows::Arguments),
    /// Show the pools as a tree, with their rates, shares and busiest members
    Tree(tree::Arguments),
    /// Show one subscriber, rule or pool: its plan, what holds it back, its flows and its last day
    Show(show::Arguments),
    /// Show what subscribers, rules and pools have used, for up to 13 months
    Usage(usage::Arguments),
    /// Watch rules, flows, pools and quotas live, and change rates in place
    Top,
    /// Follow what happens: flows that are limited, quotas, shedding, changes
    Events,
    /// Show, grant and reset allowances
    #[command(subcommand)]
    Quota(quota::Command),
    #[command(flatten)]
    Ban(ban::Command),
    /// List present and recent floods of defended pools
    Attacks,
    /// Rehearse an overload of a pool, and report what each rule lost
    Inject(inject::Arguments),
    /// Show what would become of a packet, without charging it
    Explain(explain::Arguments),
    /// Show what a policy would do to a capture
    Simulate(simulate::Arguments),
    /// Change many hosts with one command, and follow their events
    #[cfg(feature = "fleet")]
    Fleet(fleet::Arguments),
    /// Watch it work on real traffic, in namespaces of its own
    Demo,
    /// Check that this host has all that shaper needs
    Doctor(doctor::Arguments),
    /// Lift the limits that a daemon has left in force
    Detach,
    /// Make the run directory ready for a daemon that is not root
    Prepare {
        /// The user that the daemon runs as
        #[arg(long)]
        user: String,
    },
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manuals { folder: PathBuf },
}

fn dispatch(command: Command, global: &Global) -> Result<()> {
    // Before any thread starts, so that all of them are in the namespace.
    global.netns.as_deref().map(host::enter_namespace).transpose()?;
    match command {
        Command::Run(arguments) => arguments.run(global),
        Command::Change(change) => change.run(global),
        Command::Subscriber(command) => command.run(global),
        Command::Check { file } => change::check(&file, global),
        Command::Config => change::config(global),
        Command::Status => status::run(global),
        Command::Stats(arguments) => arguments.run(global),
        Command::Flows(arguments) => arguments.run(global),
        Command::Tree(arguments) => arguments.run(global),
        Command::Show(arguments) => arguments.run(global),
        Command::Usage(arguments) => arguments.run(global),
        Command::Top => top::run(global),
        Command::Events => events::run(global),
        Command::Quota(command) => command.run(global),
        Command::Ban(command) => command.run(global),
        Command::Attacks => attacks::run(global),
        Command::Inject(arguments) => arguments.run(global),
        Command::Explain(arguments) => arguments.run(global),
        Command::Simulate(arguments) => arguments.run(global),
        #[cfg(feature = "fleet")]
        Command::Fleet(arguments) => arguments.run(global),
        Command::Demo => demo::run(global),
        Command::Doctor(arguments) => arguments.run(global),
        Command::Detach => run::detach(global),
        Command::Prepare { user } => run::prepare(&user, global),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "shaper", &mut script);
            output::print(String::from_utf8_lossy(&script).trim_end())
        }
        Command::Manuals { folder } => Ok(clap_mangen::generate_to(Cli::command(), folder)?),
    }
}

pub fn main() -> ExitCode {
    const BAD_USAGE: u8 = 2;
    let Cli { command, global } = Cli::parse();
    let log = logging::start(global.verbose, global.json, matches!(command, Command::Run(_)));
    let done = dispatch(command, &global);
    drop(log);
    let Err(error) = done else { return ExitCode::SUCCESS };
    if error.is::<output::ReaderGone>() {
        return ExitCode::SUCCESS;
    }
    if !error.is::<Reported>() {
        global.output().failure(&error);
    }
    if error.is::<Problems>() { ExitCode::from(BAD_USAGE) } else { ExitCode::FAILURE }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_clash() {
        Cli::command().debug_assert();
    }
}
