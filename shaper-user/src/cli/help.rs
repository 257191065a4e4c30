//! The examples that end each command's help, and the tips for a command line that is refused.

use clap::{
    Command, CommandFactory, Error,
    error::{ContextKind, ContextValue, ErrorKind},
};

use super::Cli;

const EXIT_STATUS: &str = "Exit status: 0 done, 1 failed, 2 bad usage or policy.";

/// Each with the command whose help shows it, what it does, and what follows `shaper`.
#[rustfmt::skip]
const EXAMPLES: &[(&str, &str, &str)] = &[
    ("", "Limit each incoming flow, until Ctrl-C", "run eth0 --rate 10mbit"),
    ("", "Change that while it runs", "set default --rate 5mbit"),
    ("", "See what passes and what is dropped", "stats --watch"),
    ("", "Share a home link fairly, with short queues", "run eth0 --download 95mbit --upload 19mbit"),
    ("run", "Limit each incoming flow", "run eth0 --rate 10mbit"),
    ("run", "Limit the DNS queries of each source", "run eth0 --proto udp --dport 53 --per src --rate 200pps"),
    ("run", "Share a home link fairly, with short queues", "run eth0 --download 95mbit --upload 19mbit"),
    ("run", "Follow a line whose speed changes", "run eth0 --download 95mbit --upload 19mbit --adapt"),
    ("run", "Keep a server's clients connected through floods", "run eth0 --defend"),
    ("run", "Take the interfaces and rules from a file", "run --config policy.toml"),
    ("run", "Serve the web page too", "run --config policy.toml --web 127.0.0.1:8080"),
    ("set", "Change the rule that `shaper run IFACE` has made", "set default --rate 5mbit"),
    ("set", "Give a subscriber more for an hour", "set ann --download 200mbit --for 1h"),
    ("add", "Limit the DNS queries of each source", "add dns --proto udp --dport 53 --per src --rate 200pps"),
    ("add", "Exempt a network from the limits", "add office --src 198.51.100.0/24 --action pass"),
    ("remove", "Remove the rule `dns`", "remove dns"),
    ("apply", "See what would change", "apply policy.toml --dry-run"),
    ("apply", "Go back after a minute, unless `shaper confirm` follows", "apply policy.toml --confirm-within 60s"),
    ("confirm", "After a change with --confirm-within has turned out well", "confirm"),
    ("subscriber", "List the subscribers with their plans", "subscriber list"),
    ("subscriber add", "Add a subscriber with a plan", "subscriber add ann --addresses 100.64.0.7 --download 50mbit --upload 10mbit"),
    ("subscriber remove", "Remove the subscriber `ann`", "subscriber remove ann"),
    ("subscriber list", "Show the addresses and the plan of one", "subscriber list ann"),
    ("subscriber list", "Find busy addresses that are missing from your files", "subscriber list --unlisted"),
    ("check", "Check a policy and the files that it names; this needs no root", "check policy.toml"),
    ("config", "Save the running policy, with its live changes", "config > saved.toml"),
    ("status", "Show the interfaces, the rules and any warnings", "status"),
    ("stats", "Show the totals of each rule", "stats"),
    ("stats", "Follow the rates of one rule", "stats default --watch --interval 5s"),
    ("flows", "Show the five heaviest flows of one rule", "flows default --top 5"),
    ("tree", "Show each pool with its ten busiest members", "tree --top 10"),
    ("show", "See why a subscriber is slow", "show ann"),
    ("show", "Find a subscriber by an address", "show 100.64.0.7"),
    ("worst", "See whose own side is slowest", "worst"),
    ("worst", "See which pools have had the most resends today", "worst --pools --by retransmits --since 12h"),
    ("usage", "Show the last hour of one subscriber", "usage ann --since 1h"),
    ("usage", "Export a month for billing", "usage --month 2027-02 --csv"),
    ("top", "Watch until you press q", "top"),
    ("events", "Print each event as a line of JSON", "events --json"),
    ("events", "Hand the start of each attack to a program", "events --kind attack_started --exec /bin/cat"),
    ("changes", "See who has changed one subscriber", "changes ann"),
    ("web", "Open the page of a daemon that runs with --web", "web"),
    ("token", "Let a support desk look up and boost callers", "token add desk --role support"),
    ("token add", "Let a billing system read usage", "token add billing --role view"),
    ("token list", "See who has access", "token list"),
    ("token remove", "Log the desk out, and refuse its token", "token remove desk"),
    ("quota", "See who is nearest to the end of a quota", "quota show"),
    ("quota show", "Show what one address has used under the rule `guests`", "quota show guests --key 192.0.2.1"),
    ("quota grant", "Give a subscriber 10 GB more until the period ends", "quota grant ann 10GB"),
    ("quota reset", "Let one address start afresh under the rule `guests`", "quota reset guests --key 192.0.2.1"),
    ("ban", "Ban an address for an hour", "ban 203.0.113.9 --for 1h --reason scans"),
    ("ban", "Ban all on a blocklist", "ban --file banned.txt"),
    ("unban", "Lift one ban", "unban 203.0.113.9"),
    ("unban", "Lift all bans that the rule `players` has made", "unban --all --reason players"),
    ("bans", "See whether an address is banned, and why", "bans 203.0.113.9"),
    ("attacks", "See what the packets of each flood have in common", "attacks"),
    ("attacks", "Show one, and save a sample of its headers", "attacks 7 --pcap attack.pcap"),
    ("flowspec", "As `run` in a `process` of ExaBGP, before a link of 1 Gbit/s", "flowspec --above 700mbit"),
    ("inject", "See who would lose packets if the pool `uplink` were overloaded", "inject uplink --overload 50 --for 10s"),
    ("explain", "Find the rule that takes a DNS query", "explain --src 192.0.2.1 --dst 198.51.100.53 --proto udp --dport 53"),
    ("explain", "Ask a policy that is not in force", "explain --src 192.0.2.1 --dst 198.51.100.53 --config policy.toml"),
    ("simulate", "Try a limit on recorded traffic; this needs no root", "simulate dns.pcap --per src --rate 200pps"),
    ("simulate", "Try a whole policy", "simulate dns.pcap --config policy.toml"),
    ("fleet", "Ask all nodes, and fail unless three answer", "fleet --topic all --expect 3 status"),
    ("fleet", "Change a rule on the nodes of one topic", "fleet --topic eu.ams set default --rate 5mbit"),
    ("fleet stats", "Show what one rule has passed and dropped on each node", "fleet --topic all stats default"),
    ("fleet tree", "See how the nodes divide each shared pool", "fleet tree"),
    ("fleet forget", "Give a lost node's part to the others", "fleet forget eu.ams.edge1"),
    ("fleet events", "Follow one kind of event on all nodes", "fleet events '#.quota_spent'"),
    ("fleet events", "Miss no event while this reader is away", "fleet events --queue archive --json"),
    ("demo", "Try shaper without touching this host's interfaces", "demo"),
    ("demo", "Try the web page on a small ISP", "demo --web"),
    ("doctor", "Check the kernel, the privileges and one interface", "doctor eth0"),
    ("detach", "Lift the limits after a crash, or after a stop with --on-exit keep", "detach"),
    ("prepare", "As root, before the user `shaper` starts the daemon", "prepare --user shaper"),
    ("completions", "Install them for bash", "completions bash > /etc/bash_completion.d/shaper"),
    ("manuals", "Write them into the folder `man1`", "manuals man1"),
];

/// What to do in place of a command that other tools have.
const MISSING_COMMANDS: [(&[&str], &str); 4] = [
    (&["start", "limit", "attach"], "`shaper run eth0 --rate 10mbit` starts limiting"),
    (&["stop"], "Ctrl-C or SIGTERM stops the daemon; with no daemon, `shaper detach` lifts limits"),
    (&["reload", "restart"], "`shaper apply FILE` replaces the policy while the daemon runs"),
    (&["list", "rules"], "`shaper status` lists the interfaces and the rules"),
];

/// The whole command line, with its examples.
pub fn command() -> Command {
    with_examples(Cli::command(), "")
}

/// `path` is the names from below `shaper` down to this command.
fn with_examples(command: Command, path: &str) -> Command {
    let examples = examples(path).into_iter();
    let lines = examples.map(|(purpose, line)| format!("  # {purpose}\n  shaper {line}\n"));
    let ending = if path.is_empty() { EXIT_STATUS } else { "" };
    let text = format!("Examples:\n{}\n{ending}", String::from_iter(lines));
    command.after_help(text.trim_end().to_owned()).mut_subcommands(|child| {
        let path = format!("{path} {}", child.get_name());
        with_examples(child, path.trim_start())
    })
}

/// A command of `fleet` that a single host has too takes its examples from there.
fn examples(path: &str) -> Vec<(&'static str, String)> {
    let of = |path: &str, prefix: &str| {
        let own = EXAMPLES.iter().filter(|(command, ..)| *command == path);
        Vec::from_iter(own.map(|(_, purpose, line)| (*purpose, format!("{prefix}{line}"))))
    };
    match (of(path, ""), path.strip_prefix("fleet ")) {
        (own, Some(local)) if own.is_empty() => of(local, "fleet --topic all "),
        (own, _) => own,
    }
}

/// Adds a next step to an error that has none.
pub fn with_tip(mut error: Error, arguments: &[std::ffi::OsString]) -> Error {
    let path = path_in(arguments);
    let tip = match (error.kind(), error.get(ContextKind::InvalidSubcommand)) {
        (ErrorKind::InvalidSubcommand, Some(ContextValue::String(word))) if path.is_empty() => {
            let known = MISSING_COMMANDS.iter().find(|(words, _)| words.contains(&word.as_str()));
            known.map(|(_, tip)| (*tip).to_owned())
        }
        (ErrorKind::MissingRequiredArgument | ErrorKind::UnknownArgument, _)
            if error.get(ContextKind::SuggestedArg).is_none() =>
        {
            examples(&path).first().map(|(_, line)| format!("an example is `shaper {line}`"))
        }
        _ => None,
    };
    if let Some(tip) = tip {
        let mut tips = match error.remove(ContextKind::Suggested) {
            Some(ContextValue::StyledStrs(tips)) => tips,
            _ => Vec::new(),
        };
        tips.push(tip.into());
        // clap guesses by spelling, and would offer `top` for `stop`.
        error.remove(ContextKind::SuggestedSubcommand);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(tips));
    }
    error
}

/// The command that the arguments name, however wrong the rest of them is.
fn path_in(arguments: &[std::ffi::OsString]) -> String {
    let matches = Cli::command().ignore_errors(true).try_get_matches_from(arguments).ok();
    let first = matches.as_ref().and_then(|matches| matches.subcommand());
    let commands = std::iter::successors(first, |(_, matches)| matches.subcommand());
    Vec::from_iter(commands.map(|(name, _)| name)).join(" ")
}

#[cfg(test)]
mod tests {
    use shaper_policy::syntax::fields::{DEFINITIONS, Fields};

    use super::*;

    /// As a shell would pass them.
    fn arguments(line: &str) -> Vec<std::ffi::OsString> {
        let words = line.split_whitespace().take_while(|word| *word != ">");
        words.map(|word| word.trim_matches('\'').into()).collect()
    }

    fn check_examples(command: &Command, path: &str) {
        let help = command.get_after_help().unwrap().to_string();
        let lines = Vec::from_iter(help.lines().filter(|line| line.starts_with("  shaper ")));
        assert!(!lines.is_empty(), "`{path}` has no example");
        for line in lines {
            let parsed = super::command().try_get_matches_from(arguments(line));
            let mut matches = &parsed.unwrap_or_else(|error| panic!("{line}: {error}"));
            assert!(path_in(&arguments(line)).starts_with(path), "{line} is not about `{path}`");
            while let Some((_, inner)) = matches.subcommand() {
                matches = inner;
            }
            // To clap, the values of a rule's flags are only text.
            for field in DEFINITIONS {
                for value in matches.try_get_raw(field.name).ok().flatten().into_iter().flatten() {
                    Fields::default().set(field.name, &value.to_str().into()).expect(line);
                }
            }
        }
        for child in command.get_subcommands() {
            check_examples(child, format!("{path} {}", child.get_name()).trim_start());
        }
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        check_examples(&command(), "");
    }

    #[test]
    fn every_argument_has_help() {
        let mut commands = vec![command()];
        while let Some(command) = commands.pop() {
            for argument in command.get_arguments().filter(|it| !it.is_hide_set()) {
                assert!(argument.get_help().is_some(), "{command} {}", argument.get_id());
            }
            commands.extend(command.get_subcommands().cloned());
        }
    }

    #[test]
    fn no_two_flags_clash() {
        command().debug_assert();
    }

    #[test]
    fn a_refused_line_gets_a_next_step() {
        for (line, tip) in [
            ("shaper stop", "`shaper detach`"),
            ("shaper stts", "'stats'"),
            ("shaper set default 5mbit", "`shaper set default --rate 5mbit`"),
            ("shaper set default --rat 5mbit", "'--rate'"),
            ("shaper --netns top quota grant ann", "`shaper quota grant ann 10GB`"),
        ] {
            let error = command().try_get_matches_from(arguments(line)).unwrap_err();
            let said = with_tip(error, &arguments(line)).to_string();
            assert!(said.contains(tip), "{line}: {said}");
        }
    }
}
