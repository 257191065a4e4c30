//! The reasons for which a subscriber's download can be slow, each staged with real TCP.

use std::{path::Path as FilePath, time::Duration};

use serde_json::{Value as Json, json};

use crate::{
    net::Namespace,
    path::{Layout, Path, SERVER, TO_CLIENTS, client_address},
    shaper::Shaper,
    transfer::{Connection, Transfer},
};

/// Ann and Bob are on one mast, and Cat is on another.
const POLICY: &str = "[[pool]]\nname = 'town'\ndownload = '200mbit'\nupload = '200mbit'
    [[pool]]\nname = 'mast'\nparent = 'town'\n[[pool]]\nname = 'hill'\nparent = 'town'
    [[subscribers]]\nfile = 'plans.csv'\n";
const PLANS: &str = "name,circuit name,addresses,download,upload,pool
ann,Ann's bakery,10.1.0.1,20mbit,20mbit,mast
bob,,10.1.0.2,10mbit,10mbit,mast
cat,,10.1.0.3,2mbit,2mbit,hill\n";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    Nothing,
    Plan,
    /// With the server and the client next to each other.
    PlanNearby,
    PlanUnclamped,
    Pool,
    Quota,
    NearDelay,
    NearSlow,
    NearLoss,
    FarDelay,
    FarSlow,
    FarLoss,
    Link,
}

/// A path with 4 ms on the near side and 10 on the far one.
pub fn path() -> Path {
    path_with([4, 10])
}

pub fn path_with([near, far]: [u64; 2]) -> Path {
    let [near, far] = [near, far].map(Duration::from_millis);
    Path::create(Layout { round_trip: far, other_round_trip: Some(near), ..Layout::default() })
}

/// `keys` are those of the subscribers' section.
pub fn start<'a>(program: &FilePath, path: &'a Path, keys: &str) -> Shaper<'a> {
    let mut shaper = Shaper::new(program, &path.router);
    shaper.write("plans.csv", PLANS);
    shaper.write("policy.toml", format!("[[interface]]\nname = '{TO_CLIENTS}'\n{POLICY}{keys}"));
    shaper.start("--config policy.toml");
    shaper
}

pub fn connect(path: &Path, client: usize) -> Connection {
    Connection::open((&path.clients, client_address(client).into()), (&path.server, SERVER.into()))
}

/// Makes a host lose this many in a hundred of the packets that it forwards to Ann.
pub fn lose(host: &Namespace, percent: u32) {
    let rule = format!("ip daddr {} numgen random mod 100 < {percent} drop", client_address(0));
    host.run("nft add table ip loss");
    host.run("nft add chain ip loss lossy { type filter hook forward priority 0 ; }");
    host.run(&format!("nft add rule ip loss lossy {rule}"));
}

impl Trouble {
    pub const ALL: [Self; 13] = [
        Self::Nothing,
        Self::Plan,
        Self::PlanNearby,
        Self::PlanUnclamped,
        Self::Pool,
        Self::Quota,
        Self::NearDelay,
        Self::NearSlow,
        Self::NearLoss,
        Self::FarDelay,
        Self::FarSlow,
        Self::FarLoss,
        Self::Link,
    ];

    /// BBR takes no notice of these losses, so those go with CUBIC.
    pub fn path(self, congestion: &str) -> Path {
        let path = match self {
            Self::PlanNearby => path_with([0, 0]),
            Self::FarDelay => path_with([4, 285]),
            _ => path(),
        };
        let congestion =
            if matches!(self, Self::NearLoss | Self::FarLoss) { "cubic" } else { congestion };
        path.server.ip(&format!("route change 10.1.0.0/16 via 192.0.2.2 congctl {congestion}"));
        if matches!(self, Self::NearDelay | Self::FarDelay) {
            // A long way holds a download back only if its window has a limit.
            path.clients.ip("route change 0.0.0.0/0 via 192.0.2.9 window 200000");
        }
        path
    }

    /// Ann's download is the first.
    pub fn stage(self, path: &Path, shaper: &Shaper) -> Vec<Transfer> {
        match self {
            Self::Nothing => return vec![connect(path, 0).trickle(), connect(path, 1).download()],
            Self::FarSlow => path.server.slow_down("eth0", 5.0),
            Self::PlanUnclamped => drop(shaper.ok("set ann --no-clamp-window")),
            Self::Pool => drop(shaper.ok("set mast --download 12mbit")),
            Self::Quota => drop(shaper.ok("set ann --quota 100kB/month --quota-then 2mbit")),
            Self::NearDelay => path.set_other_round_trip(0, Duration::from_millis(285)),
            Self::NearSlow => path.set_wifi(&[0], 5.0),
            Self::Link => path.set_wifi(&[0, 1], 8.0),
            Self::NearLoss => lose(&path.access, 5),
            Self::FarLoss => lose(&path.router, 5),
            Self::Plan | Self::PlanNearby | Self::FarDelay => {}
        }
        (0..3).map(|client| connect(path, client).download()).collect()
    }

    /// The `held_by` that `show ann` should give.
    pub fn cause(self) -> Json {
        match self {
            Self::Nothing => Json::Null,
            Self::Plan | Self::PlanNearby | Self::PlanUnclamped => json!({"level": "own_rate"}),
            Self::Pool => json!({"level": "pool", "name": "mast"}),
            Self::Quota => json!({"level": "quota"}),
            Self::NearDelay | Self::NearSlow | Self::NearLoss => json!({"level": "near_side"}),
            Self::FarDelay | Self::FarSlow | Self::FarLoss => json!({"level": "far_side"}),
            Self::Link => json!({"level": "link", "name": "mast"}),
        }
    }
}
