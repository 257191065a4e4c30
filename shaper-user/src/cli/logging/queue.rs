//! Lines on their way to a reader that may have stopped reading.

use std::{
    collections::VecDeque,
    io::{self, Write},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

const MOST_BYTES: usize = 1 << 20;
/// While the reader keeps up, a line is out before its writer goes on, and a kill loses none.
const LONGEST_WAIT: Duration = Duration::from_millis(20);
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(1);

/// Each write is one line.
#[derive(Clone, Default)]
pub struct Queue(Arc<(Mutex<Backlog>, Condvar)>);

#[derive(Default)]
struct Backlog {
    lines: VecDeque<Vec<u8>>,
    /// With those of the line that is being written.
    bytes: usize,
    lost: u64,
}

impl Queue {
    pub fn start(out: impl Write + Send + 'static) -> Self {
        let queue = Self::default();
        let reader = queue.clone();
        thread::spawn(move || reader.copy_to(out));
        queue
    }

    pub fn drain(&self) {
        self.wait_until_empty(self.backlog(), PATIENCE_AT_EXIT);
    }

    fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_until_empty(&self, backlog: MutexGuard<Backlog>, patience: Duration) {
        drop(self.0.1.wait_timeout_while(backlog, patience, |backlog| backlog.bytes > 0));
    }

    fn copy_to(&self, mut out: impl Write) {
        loop {
            let waited = self.0.1.wait_while(self.backlog(), |backlog| backlog.lines.is_empty());
            let line = waited.unwrap_or_else(PoisonError::into_inner).lines.pop_front();
            let line = line.unwrap_or_default();
            out.write_all(&line).ok();
            let mut backlog = self.backlog();
            backlog.bytes -= line.len();
            let lost = if backlog.bytes == 0 { std::mem::take(&mut backlog.lost) } else { 0 };
            drop(backlog);
            self.0.1.notify_all();
            if lost > 0 {
                tracing::warn!("{lost} lines of the log are lost, since its reader was too slow");
            }
        }
    }
}

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut backlog = self.backlog();
        if backlog.bytes > MOST_BYTES {
            backlog.lost += 1;
            return Ok(line.len());
        }
        let is_keeping_up = backlog.bytes == 0;
        backlog.bytes += line.len();
        backlog.lines.push_back(line.into());
        self.0.1.notify_all();
        if is_keeping_up {
            self.wait_until_empty(backlog, LONGEST_WAIT);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
