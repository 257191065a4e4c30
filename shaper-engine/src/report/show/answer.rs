//! The one sentence that a support desk reads out.

use shaper_policy::model::subject::Kind;

use super::{Overview, Present, cause::Cause};
use crate::{quality::End, text::milliseconds};

impl Overview {
    /// Of the directions that are held back, the one with the most traffic.
    pub(super) fn most_held(&self) -> Option<&Present> {
        let held = self.directions.iter().rev().filter(|it| it.held_by.is_some());
        held.max_by_key(|it| it.traffic.passing.bytes + it.traffic.dropping.bytes)
    }

    /// `slow_end` is worth a word also where a limit is the bottleneck.
    pub(super) fn sentence(&self, slow_end: Option<End>) -> String {
        let (name, is_subscriber) = (&self.name, self.kind == Kind::Subscriber);
        let Some((present, cause)) =
            self.most_held().and_then(|it| Some((it, it.held_by.as_ref()?)))
        else {
            let is_idle = self.directions.iter().all(|it| it.traffic.passing.packets == 0);
            return format!(
                "Nothing holds `{name}` back{}.",
                if is_idle { ": it is idle" } else { "" }
            );
        };
        let near_side = if is_subscriber {
            "their own side (Wi-Fi or the radio link)"
        } else {
            "its near side"
        };
        let rate =
            present.lowered_to.map(|it| it.to_string()).or(present.rate.map(|it| it.to_string()));
        let rate = rate.map(|it| format!(" of {it}")).unwrap_or_default();
        let whose = if is_subscriber { "their" } else { "its" };
        let (near, far) = (self.evidence(End::Near), self.evidence(End::Far));
        let what = match cause {
            Cause::OwnRate if is_subscriber => format!("their plan{rate}"),
            Cause::OwnRate => format!("its own rate{rate}"),
            Cause::Quota => format!("{whose} quota, which is spent"),
            Cause::Action => format!("{whose} action, which is `drop`"),
            Cause::Suspended => "their suspension".into(),
            Cause::FullTable => "a full table".into(),
            Cause::Pool(pool) => format!("pool `{pool}`, which is full"),
            Cause::NearSide => format!("{near_side}: {near}"),
            Cause::FarSide => format!("the far side: {far}"),
            Cause::Link(pool) => {
                format!("the link of pool `{pool}`, behind which all are slow: {near}")
            }
        };
        let also = match slow_end {
            Some(End::Near) if cause.is_a_limit() => format!("; {near_side} is slow too: {near}"),
            _ => String::new(),
        };
        format!("The {} of `{name}` is held back by {what}{also}.", present.way())
    }

    fn evidence(&self, end: End) -> String {
        let round_trip = self
            .tcp
            .rtt
            .at(end)
            .map(|it| format!("a round trip takes {}", milliseconds(it.p50_ms)));
        let losses = self
            .tcp
            .each_way()
            .map(|(_, it)| if end == End::Near { it.lost_near } else { it.lost_far });
        let loss = Some(losses.fold(0.0, f64::max)).filter(|it| *it >= 0.001);
        let loss = loss.map(|it| format!("{:.1}% of the segments are lost", 100.0 * it));
        Vec::from_iter(round_trip.into_iter().chain(loss)).join(", and ")
    }
}
