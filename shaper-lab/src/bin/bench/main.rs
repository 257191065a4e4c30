//! The benchmark. It measures the real `shaper` program from outside, and sets each figure beside
//! its baseline from the same run. `cargo xtask bench` builds and starts it.

mod bypass;
mod containers;
mod daemon;
mod defence;
mod delay;
mod fair;
mod feed;
mod fleet;
mod floods;
mod harness;
mod history;
mod isp;
mod plot;
mod program;
mod quality;
mod rig;
mod samples;
mod scale;
mod shared;
mod tcp;
mod veth;
mod web;
mod window;

use std::{
    collections::HashMap, env, num::NonZero, path::PathBuf, process::ExitCode, time::Instant,
};

use shaper_lab::{net::Namespace, shaper::Shaper};

use self::harness::Family;

type Part = (&'static str, fn(&Bench));

const PARTS: &[Part] = &[
    ("program", program::beside_baselines),
    ("cpus", program::on_two_cpus),
    ("veth", veth::beside_netfilter),
    ("lists", veth::lists),
    ("syn", veth::beside_synproxy),
    ("htb", veth::beside_htb),
    ("bypass", bypass::whole_box),
    ("attach", veth::cost_of_attaching),
    ("footprint", daemon::footprint),
    ("flows", daemon::heaviest_flows),
    ("policies", scale::cost_of_a_packet),
    ("changes", scale::loading_and_changing),
    ("isp", isp::loading_and_changing),
    ("history", history::size_and_cost),
    ("web", web::screens_and_cost),
    ("simulate", scale::simulating),
    ("stages", program::stages_and_watching),
    ("tunnels", program::tunnels),
    ("tcp", tcp::policing),
    ("fair", fair::policing),
    ("window", window::beside_htb),
    ("quality", quality::all),
    ("adapt", window::adapting),
    ("floods", floods::beside_peers),
    ("ordinary", floods::ordinary_hour),
    ("defend", defence::cost_of_a_flood),
    ("bans", defence::bans),
    ("containers", containers::beside_bandwidth),
    ("fleet", fleet::one_change),
    ("shared", shared::one_limit),
];

/// These need the modules of a stock kernel, and run only when named.
const VM_PARTS: &[Part] = &[
    ("delay", delay::queueing),
    ("distance", tcp::policing_at_a_distance),
    ("fair-delay", fair::delaying),
    ("window-cake", window::beside_cake),
    ("adapt-cake", window::adapting_beside_cake),
    ("containers-delay", containers::beside_bandwidth),
];

/// Arguments such as `row=mix,crowd`, which narrow some parts.
const OPTIONS: [&str; 13] = [
    "family",
    "row",
    "limiter",
    "rtt",
    "seconds",
    "at-once",
    "subscribers",
    "flows",
    "mbit",
    "cc",
    "side",
    "ports",
    "frames",
];

#[derive(Clone)]
struct Bench {
    shaper: PathBuf,
    baselines: PathBuf,
    options: HashMap<String, String>,
}

impl Bench {
    fn shaper<'a>(&self, namespace: &'a Namespace) -> Shaper<'a> {
        Shaper::new(&self.shaper, namespace)
    }

    /// Whether the option lists `value`, or was not given.
    fn wants(&self, option: &str, value: &str) -> bool {
        self.options.get(option).is_none_or(|list| list.split(',').any(|it| it == value))
    }

    fn families(&self) -> impl Iterator<Item = Family> {
        Family::BOTH
            .into_iter()
            .filter(|it| self.wants("family", if *it == Family::V4 { "4" } else { "6" }))
    }

    /// What the option lists, or else `usual`.
    fn list<T: Clone>(
        &self,
        option: &str,
        usual: &[T],
        parse: impl Fn(&str) -> Option<T>,
    ) -> Vec<T> {
        let parse = |word| parse(word).unwrap_or_else(|| panic!("{option} cannot be `{word}`"));
        self.options.get(option).map_or(usual.into(), |list| list.split(',').map(parse).collect())
    }

    fn number(&self, option: &str) -> Option<usize> {
        let number = self.options.get(option)?.parse::<NonZero<usize>>();
        Some(number.unwrap_or_else(|error| panic!("{option}: {error}")).get())
    }
}

/// Prints a table in Markdown. The cells of `headings` and of each row are parted by `|`.
fn table(title: &str, headings: &str, rows: impl IntoIterator<Item = String>) {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::ASCII_MARKDOWN).set_header(headings.split('|'));
    for row in rows {
        table.add_row(row.split('|'));
    }
    println!("{title}\n\n{table}\n");
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    percentile(50, values)
}

/// Not a number if there are no values.
fn percentile(percent: usize, values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get(values.len() * percent / 100).copied().unwrap_or(f64::NAN)
}

fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

fn main() -> ExitCode {
    let (mut arguments, mut options) = (Vec::new(), HashMap::new());
    for argument in env::args().skip(1) {
        match argument.split_once('=').filter(|(name, _)| OPTIONS.contains(name)) {
            Some((name, value)) => drop(options.insert(name.into(), value.into())),
            None => arguments.push(argument),
        }
    }
    let names = Vec::from_iter(PARTS.iter().chain(VM_PARTS).map(|part| part.0));
    let ([shaper, baselines, wanted @ ..], true) =
        (&arguments[..], arguments.iter().skip(2).all(|it| names.contains(&&**it)))
    else {
        eprintln!("The parts are: {}", names.join(", "));
        eprintln!(
            "`fair`, `window`, `program`, `veth`, `isp`, `containers` and their kin take NAME=VALUE for: {}",
            OPTIONS.join(", ")
        );
        return ExitCode::FAILURE;
    };
    let bench = Bench { shaper: shaper.into(), baselines: baselines.into(), options };
    let named = PARTS.iter().chain(VM_PARTS).filter(|part| wanted.iter().any(|it| it == part.0));
    named.chain(PARTS.iter().filter(|_| wanted.is_empty())).for_each(|part| part.1(&bench));
    ExitCode::SUCCESS
}
