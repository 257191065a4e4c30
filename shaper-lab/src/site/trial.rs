//! Has clients use a site through a flood.

use std::{
    net::{SocketAddr, TcpListener},
    thread,
    time::{Duration, Instant},
};

use super::{
    DNS, Flood, GAME, Site, WEB,
    clients::{self, ticks},
};
use crate::traffic::Wire;

const UPLOADS: u16 = 8080;

/// Ten players and twenty resolvers are there from the start, and the server makes lookups of its
/// own. New visitors come once `peacetime` is over. Only that time counts.
#[derive(Clone, Copy)]
pub struct Trial {
    pub flood: Option<Flood>,
    pub packets_per_second: f64,
    pub peacetime: Duration,
    pub lasts: Duration,
    pub visitors_per_second: u32,
    pub has_upload: bool,
    pub answers_players: bool,
}

#[derive(Debug)]
pub struct Outcome {
    /// The shares of the players' packets that were lost, and of the queries that were answered.
    pub players_lost: f64,
    pub queries_answered: f64,
    pub lookups_answered: f64,
    /// How long each visitor has waited for its page, if that came within 3 s.
    pub visits: Vec<Option<Duration>>,
    pub uploaded_bytes: u64,
    pub flood_packets: u64,
    pub flood_cpu: Duration,
}

impl Outcome {
    /// The share of the visitors that got their page within a time.
    pub fn served_within(&self, time: Duration) -> f64 {
        self.visits.iter().flatten().filter(|it| **it <= time).count() as f64
            / self.visits.len() as f64
    }
}

impl Trial {
    pub fn new(flood: Option<Flood>, packets_per_second: f64) -> Self {
        Self {
            flood,
            packets_per_second,
            peacetime: Duration::from_secs(6),
            lasts: Duration::from_secs(6),
            visitors_per_second: 40,
            has_upload: false,
            answers_players: true,
        }
    }

    pub fn run(&self, site: &Site) -> Outcome {
        let (internet, server) = (&site.pair.sender, site.server());
        let (wire, game) = (Wire::open(internet, "eth0"), site.address(GAME));
        let uploads = server.within(|| TcpListener::bind(site.address(UPLOADS)).unwrap());
        let resolver = if game.is_ipv6() { "2001:db8::1" } else { "192.0.2.1" };
        let resolver = SocketAddr::new(resolver.parse().unwrap(), DNS);
        let [players, resolvers] =
            [1..11, 20..40].map(|it| Vec::from_iter(it.map(|it| site.client(it))));
        let start = Instant::now() + Duration::from_millis(100);
        let (onset, end) = (start + self.peacetime, start + self.peacetime + self.lasts);
        thread::scope(|scope| {
            macro_rules! within {
                ($host:ident, $work:expr) => {
                    scope.spawn(|| $host.within(|| $work))
                };
            }
            let arrived = within!(server, clients::host_game(game, self.answers_players, end));
            let played = within!(internet, clients::play(&players, game, start..end, onset));
            let queries = within!(
                internet,
                clients::query(&resolvers, site.address(DNS), ticks(100, start..end), onset)
            );
            let lookups = within!(
                server,
                clients::query(&[game.ip()], resolver, ticks(20, onset..end), onset)
            );
            let visits = within!(internet, {
                let visitors = (100..).map(|it| site.client(it));
                clients::visit(
                    visitors,
                    site.address(WEB),
                    ticks(self.visitors_per_second, onset..end),
                )
            });
            let upload = self.has_upload.then(|| {
                within!(internet, {
                    thread::sleep(onset.saturating_duration_since(Instant::now()));
                    thread::scope(|scope| {
                        scope.spawn(|| {
                            clients::upload(site.client(50), site.address(UPLOADS), onset..end)
                        });
                        clients::take_upload(&uploads)
                    })
                })
            });
            let flood = self
                .flood
                .map(|it| it.send(&wire, game.ip(), self.packets_per_second, start, onset..end));
            let (flood_packets, flood_cpu) = flood.unwrap_or_default();
            Outcome {
                players_lost: 1.0
                    - f64::from(arrived.join().unwrap()) / f64::from(played.join().unwrap()),
                queries_answered: queries.join().unwrap(),
                lookups_answered: lookups.join().unwrap(),
                visits: visits.join().unwrap(),
                uploaded_bytes: upload.map_or(0, |it| it.join().unwrap()),
                flood_packets,
                flood_cpu,
            }
        })
    }
}
