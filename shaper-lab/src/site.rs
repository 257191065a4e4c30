//! A real web, DNS and game server, and the internet in front of it.

mod clients;
mod floods;
mod trial;

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::Path,
};

use tempfile::TempDir;

pub use self::{
    floods::Flood,
    trial::{Outcome, Trial},
};
use crate::{
    net::{Namespace, Pair, Process},
    wait_until,
};

pub const WEB: u16 = 80;
pub const DNS: u16 = 53;
pub const GAME: u16 = 27_015;

/// The sender of its [`Pair`] has every client's address, and the limiter goes on the receiver.
pub struct Site {
    _daemons: [Process; 3],
    pub pair: Pair,
    /// The server, if the receiver is only its router.
    behind: Option<Namespace>,
    is_v6: bool,
    _folder: TempDir,
}

impl Site {
    pub fn new(is_v6: bool, is_behind_a_router: bool) -> Self {
        crate::allow_many_files();
        let (pair, folder) = (Pair::create(), TempDir::new().unwrap());
        pair.sender.sysctl("net.ipv6.ip_nonlocal_bind", "1");
        pair.sender.ip("route add local 10.0.0.0/8 dev lo; route add local 2001:db9::/32 dev lo");
        pair.receiver.ip("route add default via 192.0.2.1; route add ::/0 via 2001:db8::1");
        let behind = is_behind_a_router.then(|| behind(&pair));
        let server = behind.as_ref().unwrap_or(&pair.receiver);
        let _daemons = [
            nginx(server, folder.path()),
            nsd(server, &folder.path().join("server")),
            nsd(&pair.sender, &folder.path().join("resolver")),
        ];
        Self { _daemons, pair, behind, is_v6, _folder: folder }
    }

    pub fn server(&self) -> &Namespace {
        self.behind.as_ref().unwrap_or(&self.pair.receiver)
    }

    pub fn address(&self, port: u16) -> SocketAddr {
        let address = match (self.behind.is_some(), self.is_v6) {
            (false, false) => "192.0.2.2",
            (false, true) => "2001:db8::2",
            (true, false) => "198.18.0.2",
            (true, true) => "2001:db8:2::2",
        };
        SocketAddr::new(address.parse().unwrap(), port)
    }

    /// Each is in a network of its own.
    fn client(&self, number: u16) -> IpAddr {
        let [high, low] = number.to_be_bytes();
        if self.is_v6 {
            [0x2001, 0xdb9, number, 0, 0, 0, 0, 1].into()
        } else {
            [10, high, low, 1].into()
        }
    }
}

fn behind(pair: &Pair) -> Namespace {
    let (router, server) = (&pair.receiver, Namespace::create());
    router.link("inside", "198.18.0.1", &server, "198.18.0.2");
    router.sysctl("net.ipv4.ip_forward", "1");
    router.sysctl("net.ipv6.conf.all.forwarding", "1");
    router.ip(
        "address add 2001:db8:2::1/64 dev inside nodad; address add fe80::1/64 dev inside nodad",
    );
    server.ip("link set lo up; address add 2001:db8:2::2/64 dev eth0 nodad;
         route add default via 198.18.0.1; route add ::/0 via 2001:db8:2::1");
    pair.sender.ip("route add 198.18.0.2 via 192.0.2.2; route add 2001:db8:2::2 via 2001:db8::2");
    server
}

fn nginx(host: &Namespace, folder: &Path) -> Process {
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{ worker_connections 4096; }}
         http {{ access_log off; client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
         uwsgi_temp_path .; scgi_temp_path .;
         server {{ listen {WEB}; listen [::]:{WEB}; return 200 'hello'; }} }}"
    );
    fs::write(folder.join("nginx.conf"), config).unwrap();
    let nginx = Process::spawn(
        host.command("nginx").args(["-e", "nginx.log", "-c", "nginx.conf", "-p"]).arg(folder),
    );
    wait_until("nginx listens", || {
        host.run(&format!("ss -Hltn sport = :{WEB}")).lines().count() == 2
    });
    nginx
}

fn nsd(host: &Namespace, folder: &Path) -> Process {
    fs::create_dir(folder).unwrap();
    let zone =
        "$TTL 60\n@ SOA ns hostmaster 1 60 60 60 60\n@ NS ns\n@ A 192.0.2.2\nns A 192.0.2.2\n";
    let config = format!(
        "server:\n username: \"\"\n zonesdir: {folder}\n xfrdir: {folder}\n pidfile: \"\"\n database: \"\"
         zonelistfile: list\n xfrdfile: \"\"\n logfile: log\n rrl-ratelimit: 0
         remote-control:\n control-enable: no\nzone:\n name: example\n zonefile: zone\n",
        folder = folder.display()
    );
    fs::write(folder.join("zone"), zone).unwrap();
    fs::write(folder.join("nsd.conf"), config).unwrap();
    // It forks, and the end of its namespace of processes ends them all.
    let mut command = host.command("unshare");
    let nsd = Process::spawn(
        command.args(["--pid", "--kill-child", "nsd", "-d", "-c", "nsd.conf"]).current_dir(folder),
    );
    wait_until("nsd answers", || host.within(clients::resolves_locally));
    nsd
}
