//! `shaper simulate`.

use std::{fs::File, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use shaper_engine::{
    simulate::{Flaws, Report, Simulation, offline_view, peek_start},
    text::{counted, grouped},
};
use shaper_policy::{
    Interface,
    model::{rule::Rule, settings::Settings},
    syntax::values::{Glob, Net},
};

use super::{
    Global, attacks, ban,
    flags::PolicyFlags,
    flows,
    output::{Table, say},
    stats,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A pcap or pcapng file, plain or in gzip; /dev/stdin reads a pipe
    capture: PathBuf,
    /// A policy file in place of rule flags
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Treat the packets as crossing this interface [default: the policy's first]
    #[arg(long, value_name = "IFACE", help_heading = "The capture")]
    on: Option<String>,
    /// Packets from these addresses are egress [default: as the capture says, or else all ingress]
    #[arg(long, value_name = "NETS", value_delimiter = ',', help_heading = "The capture")]
    local: Vec<Net>,
    /// How many flows to show
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: usize,
    #[command(flatten)]
    flags: PolicyFlags,
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let policy = match &self.config {
            Some(file) => self.flags.policy_from(file)?,
            None => {
                let any = Interface::named(Glob("*".into()));
                self.flags.policy(vec![any], Settings::default(), || None)?
            }
        };
        let of_the_flags = policy.rules.first().filter(|_| self.config.is_none());
        let named = of_the_flags.and_then(|rule| rule.fields.interface.as_ref()?.0.first());
        let on = self.on.or(named.map(Glob::example));
        let needs_host = |rule: &&Arc<Rule>| rule.reads_cgroups() || rule.fields.mark.is_some();
        for Rule { name, .. } in policy.rules.iter().filter(needs_host).map(Arc::as_ref) {
            say(format!(
                "warning: a capture has no cgroups and no marks, which rule `{name}` asks for"
            ));
        }
        let failure = || format!("cannot read {}", self.capture.display());
        let file = File::open(&self.capture).with_context(failure)?;
        let style = ProgressStyle::with_template(
            "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} left",
        )?;
        let bar = ProgressBar::new(file.metadata()?.len())
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);

        let (start, capture) = peek_start(bar.wrap_read(file)).with_context(failure)?;
        let view = offline_view(Arc::new(policy), on.as_deref(), start)?;
        let mut simulation = Simulation::new(&view, &self.local);
        let flaws = simulation.replay(capture).with_context(failure)?;
        drop(bar);
        let report = simulation.report(self.top);
        warnings(&flaws, &report).for_each(|warning| say(format!("warning: {warning}")));
        global.report(&report, describe)
    }
}

fn warnings(flaws: &Flaws, report: &Report) -> impl Iterator<Item = String> {
    let frames = |count: u64| (count > 0).then(|| counted(count, "frame"));
    let warnings = [
        flaws.is_cut_short.then(|| {
            let read = grouped(report.packets);
            format!("the capture ends in the middle of a packet; this is for the {read} before it")
        }),
        frames(report.headers_cut).map(|frames| {
            format!("the capture has cut the headers of {frames} short; capture more of each, as with -s 128")
        }),
        flaws.unreadable.map(|(count, link)| {
            format!("this leaves out {} of unknown link types, such as {link}", counted(count, "frame"))
        }),
        frames(flaws.untimed).map(|frames| {
            format!("the capture has no times for {frames}; each is taken to come with the one before it")
        }),
        frames(flaws.repeated).map(|frames| {
            format!("the capture has {frames} twice, and a rule may charge both; capture on one interface, not on `any`")
        }),
    ];
    warnings.into_iter().flatten()
}

fn describe(report: &Report) -> String {
    let mut text = format!("{} over {:.3} s\n\n", counted(report.packets, "frame"), report.seconds);
    text += &stats::describe(&report.stats, None);
    if !report.attacks.is_empty() {
        text += &format!("\n\n{}", attacks::describe(&report.attacks).trim_end());
    }
    if report.bans.count > 0 {
        text += &format!("\n\n{}", ban::describe(&report.bans).trim_end());
    }
    let mut needs = Table::new(["RULE", ">RATE", ">CAPACITY", ">DROPS NOTHING FROM"]);
    let mut worst = Vec::from_iter(
        report.stats.rules.iter().filter_map(|rule| Some((rule, rule.need.as_ref()?))),
    );
    if worst.is_empty() {
        return text;
    }
    worst.sort_by_key(|(rule, _)| {
        rule.subscriber.then_some(std::cmp::Reverse(rule.total.dropped.bytes))
    });
    for (rule, need) in
        worst.iter().take(worst.partition_point(|it| !it.0.subscriber) + report.flows.len())
    {
        needs.add(&[&rule.name, &need.limit.rate, &need.limit.capacity, &need.smallest_capacity]);
    }
    let flows = report.flows.iter();
    let rows = flows.map(|it| flows::row(&it.flow).chain([it.smallest_capacity.clone()]));
    let heaviest = Table::of(flows::HEADINGS.into_iter().chain([">DROPS NOTHING FROM"]), rows);
    format!("{text}\n\n{needs}\n{heaviest}")
}
