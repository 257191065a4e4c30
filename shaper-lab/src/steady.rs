//! Traffic in the background of a test.

use std::{
    sync::mpsc::{RecvTimeoutError, channel},
    thread,
    time::Duration,
};

use crate::{frame::Frame, net::Namespace, traffic::Wire};

const PAUSE: Duration = Duration::from_millis(2);
const LONGEST: Duration = Duration::from_secs(120);

/// Sends each frame from `eth0` up to 500 times a second, until `work` returns or panics.
pub fn flowing(sender: &Namespace, frames: &[Frame], work: impl FnOnce()) {
    let (wire, frames) =
        (Wire::open(sender, "eth0"), Vec::from_iter(frames.iter().map(Frame::bytes)));
    thread::scope(|scope| {
        let (_running, ended) = channel::<()>();
        scope.spawn(move || {
            let (start, rounds) =
                (std::time::Instant::now(), LONGEST.div_duration_f64(PAUSE) as u32);
            for _ in (0..rounds).take_while(|_| start.elapsed() < LONGEST) {
                frames.iter().for_each(|frame| wire.send(frame));
                if ended.recv_timeout(PAUSE) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
        });
        work();
    });
}
