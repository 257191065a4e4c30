//! Traffic that goes on while a test does something else.

use std::{
    sync::mpsc::{TryRecvError, channel},
    thread,
    time::Duration,
};

use crate::traffic::pace;

const BURST: Duration = Duration::from_millis(20);
/// Ten minutes' worth.
const MOST_BURSTS: usize = 30_000;

/// Calls `send` at `rate` a second, from before `work` starts until after it has ended.
pub fn flood_during<T>(rate: f64, mut send: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    let (begun, has_begun) = channel();
    // It is also dropped if `work` panics.
    let (working, is_working) = channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            for _ in 0..MOST_BURSTS {
                let is_last = is_working.try_recv() == Err(TryRecvError::Disconnected);
                pace(rate, BURST, |_| send());
                begun.send(()).ok();
                if is_last {
                    return;
                }
            }
            panic!("the work has outlasted the flood");
        });
        let _working = working;
        has_begun.recv().unwrap();
        work()
    })
}
