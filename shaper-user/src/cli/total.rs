//! The flags that put the one rule of `run` and `simulate` into a pool.

use std::sync::Arc;

use shaper_policy::{
    Policy,
    check::intent::POOL_OF_FLAGS,
    model::pool::{Pool, PoolFields},
    refuse,
    syntax::{
        fields::Fields,
        problems::Problems,
        quantity::Rate,
        values::{Directions, List, Name, Per, Switch},
    },
};

#[derive(clap::Args)]
#[command(next_help_heading = "Under a flood")]
pub struct TotalFlags {
    /// Serve proven traffic first in a flood. It needs no rate; a --rate with no --per is a limit on the total
    #[arg(long)]
    defend: bool,
    /// A limit on all buckets together: the pool `total`
    #[arg(long, value_name = "RATE")]
    total: Option<Rate>,
}

impl TotalFlags {
    pub fn is_empty(&self) -> bool {
        !self.defend && self.total.is_none()
    }

    /// Gives the fields that are left for the rule.
    pub fn add_pool(&self, mut rule: Fields, policy: &mut Policy) -> Result<Fields, Problems> {
        if self.is_empty() {
            return Ok(rule);
        }
        let defend = self.defend.then_some(Switch(true));
        let mut pool = PoolFields { rate: self.total, defend, ..PoolFields::default() };
        let is_for_all = rule.per.as_ref().is_none_or(|per| per.0 == [Per::All]);
        let has_rate = [rule.rate, rule.download, rule.upload, rule.packet_rate] != [None; 4];
        if self.total.is_none() && !has_rate {
            rule.per.get_or_insert(List(vec![Per::Src]));
            pool.capacity = rule.capacity.take();
        } else if self.total.is_none() && is_for_all {
            if rule.packet_rate.is_some() || rule.rate.is_some() == rule.download.is_some() {
                refuse!(
                    "--defend takes one limit on the total: give --rate alone, or --total beside a --rate for each key of --per"
                );
            }
            if rule.upload.is_some() {
                rule.direction.get_or_insert(Directions::Both);
            }
            pool.rate = rule.rate.take().or(rule.download.take());
            pool.egress_rate = rule.egress_rate.take().or(rule.upload.take());
            (pool.capacity, rule.per) = (rule.capacity.take(), Some(List(vec![Per::Src])));
        }
        policy.pools = vec![
            Pool::new(POOL_OF_FLAGS.into(), pool, None).map_err(|(_, why)| Problems::of(why))?,
        ];
        policy.pool_indices = Arc::new([(POOL_OF_FLAGS.into(), 0)].into_iter().collect());
        rule.pool.get_or_insert(Name(POOL_OF_FLAGS.into()));
        Ok(rule)
    }
}
