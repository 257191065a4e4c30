//! Limits failed logins.
//!
//! A valid token is never refused. It cannot be guessed, and otherwise anybody behind the same
//! proxy could lock its holder out.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
    sync::Mutex,
    time::{Duration, Instant},
};

use tracing::warn;

use crate::daemon::{mutex::lock, tokens::Digest};

pub const WINDOW: Duration = Duration::from_secs(60);
pub const TOO_MANY: &str = "too many logins have failed: wait a minute";
const MOST_FROM_A_NETWORK: usize = 10;
const MOST_NETWORKS: usize = 100;

#[derive(Default)]
pub struct Failures(Mutex<HashMap<IpAddr, (Instant, Vec<Digest>)>>);

impl Failures {
    /// Notes a wrong secret, and tells whether that is within the limit. One that comes again is no
    /// new guess: it is a script with an old token.
    pub fn admit(&self, from: IpAddr, digest: Digest) -> bool {
        self.admit_at(from, digest, Instant::now())
    }

    fn admit_at(&self, from: IpAddr, digest: Digest, now: Instant) -> bool {
        let (mut all, network) = (lock(&self.0), network_of(from));
        all.retain(|_, (since, _)| now - *since < WINDOW);
        if all.len() >= MOST_NETWORKS && !all.contains_key(&network) {
            return false;
        }
        let (_, tried) = all.entry(network).or_insert((now, Vec::new()));
        if tried.len() < MOST_FROM_A_NETWORK && !tried.contains(&digest) {
            warn!("web: a login from {} has failed", from.to_canonical());
            tried.push(digest.clone());
        }
        tried.contains(&digest)
    }
}

fn network_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_network_has_ten_guesses_a_minute() {
        let (failures, start) = (Failures::default(), Instant::now());
        let guess = |from: &str, secret: u32, after: Duration| {
            failures.admit_at(from.parse().unwrap(), Digest::of(&secret.to_string()), start + after)
        };
        assert!((0..10).all(|it| guess(&format!("2001:db8::{it}"), it, Duration::ZERO)));
        assert!(!guess("2001:db8::77", 10, WINDOW / 2));
        assert!(guess("2001:db8::77", 3, WINDOW / 2) && guess("2001:db8:1::1", 10, WINDOW / 2));
        assert!(guess("2001:db8::77", 10, WINDOW));

        let admitted = (0..200).filter(|it| guess(&format!("192.0.2.{it}"), 0, 2 * WINDOW));
        assert_eq!(admitted.count(), MOST_NETWORKS);
    }
}
