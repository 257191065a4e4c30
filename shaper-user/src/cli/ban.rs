//! `shaper ban`, `unban` and `bans`.

use std::path::PathBuf;

use anyhow::Result;
use hyper::Method;
use shaper_engine::{
    report::bans::{BanChange, BanReport, Bans, placed},
    text::{counted, duration},
};
use shaper_policy::syntax::{
    files::File,
    lists::{self, Prefixes},
    problems::Problems,
    quantity::Time,
    values::{Net, items},
};

use super::{
    Global,
    output::{Table, and_more, cells, say, say_all},
};
use crate::api::{BanBody, BanQuery, UnbanBody, client::Request};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Drop all that comes from some addresses, unless a `pass` rule takes it
    Ban {
        #[command(flatten)]
        who: Addresses,
        /// How long, such as 1h [default: an ipset's own timeouts, or else until `shaper unban`]
        #[arg(long = "for", value_name = "TIME")]
        lasts: Option<Time>,
        /// A note that `shaper bans` shows
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        /// Shorten no ban, and hold this one beside those with other reasons
        #[arg(long)]
        keep_longer: bool,
        /// Ban even a prefix that covers one of the host's own addresses
        #[arg(long)]
        force: bool,
    },
    /// Lift bans
    #[command(mut_arg("addresses", |it| it.required_unless_present("all")))]
    Unban {
        #[command(flatten)]
        who: Addresses,
        /// Lift every ban, or with --reason all that have that reason
        #[arg(long, conflicts_with_all = ["addresses", "file"])]
        all: bool,
        /// Only bans with this reason, or those that the rule of this name has made
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// List the bans, with the time left, the reason and what each has dropped
    Bans(BanQuery),
}

#[derive(clap::Args)]
pub struct Addresses {
    /// Addresses or prefixes
    #[arg(value_name = "ADDRESS", required_unless_present = "file")]
    addresses: Vec<String>,
    /// A file of them, one a line, or the output of `ipset save`
    #[arg(long, value_name = "LIST")]
    file: Option<PathBuf>,
}

impl Addresses {
    fn read(self) -> Result<Prefixes, Problems> {
        let given = self.addresses.iter().flat_map(|text| items(text)).map(str::parse);
        let mut nets: Vec<Net> = given.collect::<Result<_, _>>().map_err(Problems::of)?;
        let Some(path) = self.file else {
            return if nets.is_empty() {
                Err(Problems::of("the address is empty"))
            } else {
                Ok(Prefixes { nets, timeouts: Vec::new() })
            };
        };
        let (file, mut problems) = (File::read(&path).map_err(Problems::of)?, Problems::default());
        let list = lists::prefixes(&path, &file.text, &mut problems);
        nets.extend(list.nets);
        let (nets, warnings) = problems.finish(nets)?;
        say_all(&warnings);
        Ok(Prefixes { nets, ..list })
    }
}

/// Puts the answer to `ban` or `unban` into words.
pub type Wording = Box<dyn Fn(&BanChange) -> String>;

impl Command {
    pub fn run(self, global: &Global) -> Result<()> {
        let (request, wording) = self.request()?;
        let Some(wording) = wording else {
            return global.report(&global.ask(request)?, describe);
        };
        let change: BanChange = global.ask(request)?;
        change.warnings.iter().for_each(|warning| say(format!("warning: {warning}")));
        global.report(&change, wording)
    }

    /// There is no wording for `bans`, which changes nothing.
    pub fn request(self) -> Result<(Request, Option<Wording>)> {
        Ok(match self {
            Self::Bans(query) => (Request::get("bans").query(&query)?, None),
            Self::Ban { who, lasts, reason, keep_longer, force } => {
                let Prefixes { nets: addresses, mut timeouts } = who.read()?;
                let end = match lasts {
                    Some(time) => {
                        timeouts.clear();
                        format!("for {time}")
                    }
                    None if timeouts.is_empty() => "until `shaper unban`".into(),
                    None => "for as long as the list says".into(),
                };
                let body = BanBody { addresses, lasts, timeouts, reason, keep_longer, force };
                let request = Request::new(Method::POST, "bans").body(&body)?;
                (request, Some(wording(body.addresses, move |who| format!("banned {who} {end}"))))
            }
            Self::Unban { who, all, reason } => {
                let addresses = if all { Vec::new() } else { who.read()?.nets };
                let body = UnbanBody { addresses, all, reason };
                let request = Request::new(Method::POST, "bans/lift").body(&body)?;
                (request, Some(wording(body.addresses, |who| format!("unbanned {who}"))))
            }
        })
    }
}

fn wording(addresses: Vec<Net>, done: impl Fn(String) -> String + 'static) -> Wording {
    Box::new(move |change| match addresses[..] {
        _ if !change.changed => "no change".into(),
        [only] => done(only.to_string()),
        _ => done(counted(change.count as u64, "source")),
    })
}

pub const HEADINGS: [&str; 5] = ["ADDRESS", ">TIME LEFT", ">DROPPED", ">BYTES", "REASON"];

pub fn row(ban: &BanReport) -> Vec<String> {
    let start = [placed(&ban.address, ban.network), time_left(ban)].into_iter();
    start.chain(cells(ban.dropped)).chain([ban.reason.clone()]).collect()
}

pub fn time_left(ban: &BanReport) -> String {
    ban.seconds_left.map_or("no end".into(), duration)
}

pub fn describe(Bans { bans, count }: &Bans) -> String {
    if *count == 0 {
        return "no ban".into();
    }
    and_more(Table::of(HEADINGS, bans.iter().map(row)), count - bans.len())
}
