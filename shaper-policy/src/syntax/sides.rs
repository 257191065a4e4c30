//! The two sides of a rule, a subscriber or a pool: their names, and the keys that set them.

use shaper_common::abi::side::Side;

use super::quantity::Rate;

pub fn side_name(has_subscriber_sides: bool, side: Side) -> &'static str {
    (if has_subscriber_sides { ["download", "upload"] } else { ["ingress", "egress"] })[side]
}

pub fn side_named(name: &str) -> Side {
    let is_in = [false, true].iter().any(|it| side_name(*it, Side::In) == name);
    if is_in { Side::In } else { Side::Out }
}

/// A key, and the rate that was written for it.
pub type Written = (&'static str, Option<Rate>);

/// A rate that one key sets for both sides, unless a side has a key of its own. With `rate = 10mbit`
/// and `upload = 2mbit`, the download is 10 Mbit/s.
#[derive(Clone, Copy)]
pub struct SidedRate {
    pub both: Written,
    pub own: [Written; 2],
}

impl SidedRate {
    /// The key that decides about `side`, and its rate.
    pub fn source(self, side: Side) -> Written {
        if self.own[side].1.is_some() { self.own[side] } else { self.both }
    }

    pub fn get(self, side: Side) -> Option<Rate> {
        self.source(side).1
    }

    pub fn by_side(self) -> [Option<Rate>; 2] {
        Side::BOTH.map(|side| self.get(side))
    }

    /// The rate of each side, under that side's own key.
    pub fn by_key(self) -> [Written; 2] {
        Side::BOTH.map(|side| (self.own[side].0, self.get(side)))
    }
}

/// Gives `rates` and `minimums` to a struct that has their six keys.
macro_rules! sided_rates {
    ($type:ty) => {
        impl $type {
            pub fn rates(&self) -> SidedRate {
                let own = [("download", self.download), ("upload", self.upload)];
                SidedRate { both: ("rate", self.rate), own }
            }

            pub fn minimums(&self) -> SidedRate {
                let own = [("min_download", self.min_download), ("min_upload", self.min_upload)];
                SidedRate { both: ("min_rate", self.min_rate), own }
            }

            /// Lowers each minimum to the rate of its side, and words a warning if any was higher. It
            /// writes `min_rate` unless the sides `have_keys` of their own.
            pub fn lower_minimums(
                &mut self,
                rates: [Option<Rate>; 2],
                have_keys: bool,
            ) -> Option<String> {
                let mut warning = None;
                for side in Side::BOTH {
                    let pair = self.minimums().get(side).zip(rates[side]);
                    let Some((asked, rate)) = pair.filter(|(asked, rate)| asked.exceeds(*rate))
                    else {
                        continue;
                    };
                    let own = [&mut self.min_download, &mut self.min_upload]
                        .into_iter()
                        .nth(side as usize);
                    *own.filter(|_| have_keys).unwrap_or(&mut self.min_rate) = Some(rate);
                    warning = Some(format!(
                        "its minimum of {asked} is above its own rate, so {rate} counts"
                    ));
                }
                warning
            }
        }
    };
}

pub(crate) use sided_rates;
