//! What `cargo xtask soak` runs as root.

use std::time::Duration;

use shaper_lab::soak::Soak;

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [shaper, release, seed, seconds, kills] = &arguments[..] else {
        panic!("usage: soak SHAPER RELEASE SEED SECONDS KILLS");
    };
    let [seed, seconds, kills] = [seed, seconds, kills].map(|it| it.parse().unwrap());
    let time = Duration::from_secs(seconds);
    print!("{}", Soak { shaper: shaper.into(), release: release.into(), seed, time, kills }.run());
}
