//! The command line. Data goes to stdout and messages to stderr.

mod attacks;
mod ban;
mod change;
mod changes;
mod demo;
mod doctor;
mod events;
mod explain;
mod flags;
#[cfg(feature = "fleet")]
mod fleet;
mod flows;
mod flowspec;
mod global;
mod help;
mod inject;
mod logging;
mod output;
mod policy;
mod quality;
mod quota;
mod run;
mod run_dir;
mod show;
mod simulate;
mod stats;
mod status;
mod subscriber;
mod top;
mod total;
mod tree;
mod usage;
mod web;
mod worst;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{FromArgMatches, Parser, Subcommand};
use shaper_datapath::host;
use shaper_policy::syntax::problems::Problems;
use tracing::Level;

use self::{
    global::Global,
    output::{Reported, is_terminal},
};

/// Limits traffic inside the kernel, with a leaky bucket for each flow
#[derive(Parser)]
#[command(name = "shaper", version, max_term_width = 110)]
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
    /// Check a policy file, and list every error and warning
    Check {
        /// The policy, in TOML
        file: PathBuf,
    },
    /// Print the running policy as TOML
    Config,
    /// Show the interfaces and rules in force, and any warnings
    Status,
    /// Show what was passed and dropped
    Stats(stats::Arguments),
    /// Show the heaviest flows and their buckets
    Flows(flows::Arguments),
    /// Show the pools as a tree, with their rates, shares and busiest members
    Tree(tree::Arguments),
    /// Show one subscriber, rule or pool: its plan, what holds it back, its flows and its last day
    Show(show::Arguments),
    /// List who is suffering from long round trips, resends or drops, the worst first
    Worst(crate::api::history::WorstQuery),
    /// Show what subscribers, rules and pools have used, for up to 13 months
    Usage(usage::Arguments),
    /// Watch rules, flows, pools and quotas live, and change rates in place
    Top {
        /// Only those with this in their name, or subscribers with this address, MAC or part of a circuit's name
        #[arg(value_name = "TEXT")]
        filter: Option<String>,
    },
    /// Follow what happens: flows that are limited, quotas, shedding, changes
    Events(events::Arguments),
    /// List who has changed what, the latest first
    Changes(crate::api::TextQuery),
    /// Print a link that logs you in to the web page once
    Web(web::LinkArguments),
    /// Add, list and remove the tokens of the web page and its API
    #[command(subcommand)]
    Token(web::TokenCommand),
    /// Show, raise and reset quotas
    #[command(subcommand)]
    Quota(quota::Command),
    #[command(flatten)]
    Ban(ban::Command),
    /// List the floods of the last 90 days, or show one
    Attacks(attacks::Arguments),
    /// Have the provider drop large attacks, as a process of ExaBGP
    Flowspec(flowspec::Arguments),
    /// Treat a pool as overloaded for a while, and report what each rule lost
    Inject(inject::Arguments),
    /// Show which rule would take a packet, and whether it would pass
    Explain(explain::Arguments),
    /// Show what a policy would do to a capture
    Simulate(simulate::Arguments),
    /// Change many hosts with one command, and follow their events
    #[cfg(feature = "fleet")]
    Fleet(fleet::Arguments),
    /// Watch shaper limit real traffic, in network namespaces of its own
    Demo {
        /// Keep a small ISP alive until Ctrl-C, and serve its web page on loopback
        #[arg(long)]
        web: bool,
    },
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
    Completions {
        /// The shell that is to read them
        shell: clap_complete::Shell,
    },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manuals {
        /// A folder that exists
        folder: PathBuf,
    },
}

fn dispatch(command: Command, global: &Global) -> Result<()> {
    // Before any thread starts, so that all of them are in the namespace.
    global.netns.as_deref().map(host::enter_namespace).transpose()?;
    match command {
        Command::Run(arguments) => arguments.run(global),
        Command::Change(change) => change.run(global),
        Command::Subscriber(command) => command.run(global),
        Command::Check { file } => policy::check(&file, global),
        Command::Config => policy::config(global),
        Command::Status => status::run(global),
        Command::Stats(arguments) => arguments.run(global),
        Command::Flows(arguments) => arguments.run(global),
        Command::Tree(arguments) => arguments.run(global),
        Command::Show(arguments) => arguments.run(global),
        Command::Usage(arguments) => arguments.run(global),
        Command::Worst(query) => worst::run(&query, global),
        Command::Top { filter } => top::run(filter.unwrap_or_default(), global),
        Command::Events(arguments) => arguments.run(global),
        Command::Changes(query) => changes::run(&query, global),
        Command::Web(arguments) => arguments.run(global),
        Command::Token(command) => command.run(global),
        Command::Quota(command) => command.run(global),
        Command::Ban(command) => command.run(global),
        Command::Attacks(arguments) => arguments.run(global),
        Command::Flowspec(arguments) => arguments.run(global),
        Command::Inject(arguments) => arguments.run(global),
        Command::Explain(arguments) => arguments.run(global),
        Command::Simulate(arguments) => arguments.run(global),
        #[cfg(feature = "fleet")]
        Command::Fleet(arguments) => arguments.run(global),
        Command::Demo { web: false } => demo::run(global),
        Command::Demo { web: true } => demo::isp::run(global),
        Command::Doctor(arguments) => arguments.run(global),
        Command::Detach => run_dir::detach(global),
        Command::Prepare { user } => run_dir::prepare(&user, global),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut help::command(), "shaper", &mut script);
            output::print(String::from_utf8_lossy(&script).trim_end())
        }
        Command::Manuals { folder } => Ok(clap_mangen::generate_to(help::command(), folder)?),
    }
}

fn parse() -> Result<Cli, clap::Error> {
    let arguments = Vec::from_iter(std::env::args_os());
    let matches = help::command().try_get_matches_from(&arguments);
    Cli::from_arg_matches(&matches.map_err(|error| help::with_tip(error, &arguments))?)
}

pub fn main() -> ExitCode {
    const BAD_USAGE: u8 = 2;
    let Cli { command, global } = parse().unwrap_or_else(|error| error.exit());
    // The page of the demo tells what its daemon would log.
    let level =
        if matches!(command, Command::Demo { web: true }) { Level::ERROR } else { Level::INFO };
    let log = logging::start(level, &global, matches!(command, Command::Run(_)));
    let done = dispatch(command, &global);
    drop(log);
    let Err(error) = done else { return ExitCode::SUCCESS };
    if error.is::<output::ReaderGone>() {
        return ExitCode::SUCCESS;
    }
    if !error.is::<Reported>() {
        global.failure(&error);
    }
    if error.is::<Problems>() { ExitCode::from(BAD_USAGE) } else { ExitCode::FAILURE }
}
