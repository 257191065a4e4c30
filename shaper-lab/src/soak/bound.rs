//! The bound of a bucket: over any time it admits at most its capacity, the integral of its rate,
//! and one packet for each CPU.

/// A packet that has arrived, and so was admitted between these two times, in seconds.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub sent: f64,
    pub read: f64,
}

/// The highest rate that can have been in force at each time.
pub struct Rates(Vec<Step>);

struct Step {
    from: f64,
    pps: f64,
    leaked_before: f64,
}

impl Rates {
    pub fn starting_at(pps: f64) -> Self {
        Self(vec![Step { from: 0.0, pps, leaked_before: 0.0 }])
    }

    pub fn set(&mut self, from: f64, pps: f64) {
        self.0.push(Step { from, pps, leaked_before: self.leaked_until(from) });
    }

    fn leaked_until(&self, time: f64) -> f64 {
        let step = &self.0[self.0.partition_point(|step| step.from <= time) - 1];
        step.leaked_before + step.pps * (time - step.from)
    }

    /// The largest ratio of arrivals to the bound, over all spans of time. `burst` is the part of
    /// the bound that does not grow with time. A delay only widens a span, and lowers its ratio.
    pub fn worst_ratio(&self, burst: u64, arrivals: &[Arrival]) -> f64 {
        let leaked = |it: &Arrival| [it.sent, it.read].map(|time| self.leaked_until(time));
        let mut spans = Vec::from_iter(arrivals.iter().map(leaked));
        spans.sort_by(|[_, one], [_, other]| one.total_cmp(other));
        let ratios = spans.iter().flat_map(|[start, _]| {
            let within = spans.iter().filter(move |[sent, _]| sent >= start).zip(1..);
            within.map(move |([_, end], count)| f64::from(count) / (burst as f64 + end - start))
        });
        ratios.fold(0.0, f64::max)
    }
}
