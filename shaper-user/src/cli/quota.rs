//! `shaper quota`.

use anyhow::Result;
use hyper::Method;
use shaper_engine::{
    report::quotas::{QuotaUse, Quotas},
    text::{counted, scaled},
};
use shaper_policy::syntax::quota::Amount;

use super::{
    Global,
    flows::level,
    output::{Table, and_more},
};
use crate::{
    api::{QuotaQuery, client::Request},
    daemon::overrides::Adjusted,
};

const ROWS_SHOWN: usize = 50;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what has been used, the fullest first
    Show {
        /// Only this rule or subscriber
        rule: Option<String>,
        #[command(flatten)]
        key: Key,
        /// How many to show [default: 50, and all with --json]
        #[arg(long, value_name = "N")]
        top: Option<usize>,
    },
    /// Add to this period's allowance
    Grant {
        /// The rule or subscriber that has the quota
        rule: String,
        /// Such as 10GB or "100 packets"
        amount: Amount,
        #[command(flatten)]
        key: Key,
    },
    /// Clear this period's use, of one key or of all
    Reset {
        /// The rule or subscriber that has the quota
        rule: String,
        #[command(flatten)]
        key: Key,
    },
}

#[derive(clap::Args)]
pub struct Key {
    /// Whose quota, with a value for each part of the rule's `per`: 192.0.2.1, or src=192.0.2.1,dport=53
    #[arg(long)]
    key: Option<String>,
}

impl Command {
    pub fn run(self, global: &Global) -> Result<()> {
        let (action, query) = match self {
            Self::Show { rule, key: Key { key }, top } => {
                let top = top.or((!global.json).then_some(ROWS_SHOWN));
                let query = QuotaQuery { rule, key, top, ..QuotaQuery::default() };
                return global.report(&global.ask(Request::get("quotas").query(&query)?)?, show);
            }
            Self::Grant { rule, amount, key: Key { key } } => (
                "grant",
                QuotaQuery { rule: Some(rule), key, amount: Some(amount), ..QuotaQuery::default() },
            ),
            Self::Reset { rule, key: Key { key } } => {
                ("reset", QuotaQuery { rule: Some(rule), key, ..QuotaQuery::default() })
            }
        };
        let adjusted: Adjusted =
            global.ask(Request::new(Method::POST, "quotas").named(action).query(&query)?)?;
        global.report(&adjusted, |it| {
            if it.changed { listed(&it.quotas, it.keys) } else { "no change".into() }
        })
    }
}

fn show(Quotas { quotas, keys }: &Quotas) -> String {
    if *keys == 0 { "no key has used a quota in this period".into() } else { listed(quotas, *keys) }
}

pub fn amount(quota: &QuotaUse, units: u64) -> String {
    if quota.unit == "bytes" { scaled(units as f64, "B") } else { counted(units, "packet") }
}

pub fn listed(quotas: &[QuotaUse], keys: usize) -> String {
    let mut table =
        Table::new(["RULE", "KEY", ">ALLOWANCE", ">USED", ">REMAINING", "SHARE", "NEXT RESET"]);
    for quota in quotas {
        let zone = jiff::tz::TimeZone::system();
        let reset = quota.resets_at.map_or("not begun".into(), |time| {
            time.to_zoned(zone).strftime("%F %T %Z").to_string()
        });
        let [allowance, used, remaining] =
            [quota.allowance, quota.used, quota.remaining].map(|units| amount(quota, units));
        let share = level(quota.share_used().min(1.0));
        table.add(&[&quota.rule, &quota.key, &allowance, &used, &remaining, &share, &reset]);
    }
    and_more(table.to_string(), keys - quotas.len())
}
