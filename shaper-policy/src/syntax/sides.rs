//! What the two sides of a rule, a subscriber or a pool are called.

use shaper_common::abi::side::Side;

pub fn side_name(has_subscriber_sides: bool, side: Side) -> &'static str {
    (if has_subscriber_sides { ["download", "upload"] } else { ["ingress", "egress"] })[side]
}
