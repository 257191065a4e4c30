//! The policy that a trial starts with. One stream of packets meets each rule.

pub const CAPACITY: u64 = 9;
pub const QUOTA: u64 = 50;
pub const FIRST_RATE: f64 = 40.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Limit {
    /// Whatever arrives has found a gap.
    Denied,
    /// Nothing may be dropped.
    Open,
    /// So many packets a second.
    Bucket(f64),
    /// A bucket whose rate is changed.
    Retuned,
    /// A pool of [`FIRST_RATE`].
    Pool,
    /// A quota that is granted more.
    Quota,
}

pub struct Stream {
    pub name: &'static str,
    pub limit: Limit,
    pub per: &'static str,
    pub is_egress: bool,
    pub port: u16,
}

pub const ALL: &[Stream] = &[
    ingress("denied", 1000, "", Limit::Denied),
    ingress("open", 1001, "flow", Limit::Open),
    ingress("full-bucket", 1002, "flow", Limit::Bucket(1.0 / 3600.0)),
    ingress("steady-bucket", 1003, "all", Limit::Bucket(20.0)),
    ingress("retuned-flow", 1004, "flow", Limit::Retuned),
    ingress("retuned-all", 1005, "all", Limit::Retuned),
    ingress("pool", 1006, "all", Limit::Pool),
    ingress("quota-src", 1007, "src", Limit::Quota),
    ingress("quota-all", 1008, "all", Limit::Quota),
    Stream { is_egress: true, ..ingress("egress", 1009, "dst", Limit::Bucket(1.0)) },
];

/// With no pool, quota or egress, the kernel verifies a start in a third of the time.
pub const PLAIN: &[Stream] = ALL.split_at(6).0;

const fn ingress(name: &'static str, port: u16, per: &'static str, limit: Limit) -> Stream {
    Stream { name, limit, per, is_egress: false, port }
}

impl Stream {
    fn rule(&self) -> String {
        let Self { name, per, port, .. } = self;
        let bucket = |rate| format!("per = '{per}'\nrate = '{rate}'\ncapacity = {CAPACITY}");
        let limit = match self.limit {
            Limit::Denied => "action = 'drop'".into(),
            Limit::Open => format!("per = '{per}'\nrate = '10gbit'"),
            Limit::Bucket(pps) => bucket(format!("{}/hour", (pps * 3600.0).round())),
            Limit::Retuned => bucket(format!("{FIRST_RATE}pps")),
            Limit::Pool => format!(
                "pool = 'shared'\npriority = 0
                 [[pool]]\nname = 'shared'\nrate = '{FIRST_RATE}pps'\ncapacity = {CAPACITY}"
            ),
            Limit::Quota => format!("per = '{per}'\nquota = '{QUOTA} packets/7d'"),
        };
        let direction = if self.is_egress { "egress" } else { "ingress" };
        format!("[[rule]]\nname = '{name}'\ndirection = '{direction}'\ndport = {port}\n{limit}\n")
    }
}

/// The tables are small, to keep a start cheap.
pub fn policy(streams: &[Stream], hook: &str, has_bypass: bool) -> String {
    let interface = if has_bypass { "name = 'eth0'\nbypass = true" } else { "name = 'eth*'" };
    let rules = String::from_iter(streams.iter().map(Stream::rule));
    format!(
        "[daemon]\nmax_flows = 1024\nmax_quota_keys = 100
         [[interface]]\n{interface}\nhook = '{hook}'\n{rules}"
    )
}
