//! A wall clock of one daemon's own, through libfaketime. Its monotonic clock stays the kernel's.

use std::{env, fs, path::PathBuf};

use crate::{shaper::Shaper, wait_until};

pub struct WallClock(PathBuf);

impl WallClock {
    /// It stands still at `time`, which is one of UTC such as `2027-03-01 12:00:00`.
    pub fn new(shaper: &Shaper, time: &str) -> Self {
        let clock = Self(shaper.path("clock"));
        clock.set(time);
        clock
    }

    pub fn set(&self, time: &str) {
        let draft = self.0.with_extension("new");
        fs::write(&draft, time).unwrap();
        fs::rename(draft, &self.0).unwrap();
    }

    /// Starts a daemon on this clock, with these arguments to `run`, and waits for its first save.
    #[track_caller]
    pub fn start(&self, shaper: &mut Shaper, arguments: &str) {
        // A static program loads no library, so xtask names another build beside it.
        let program = env::var_os("SHAPER_DYNAMIC").map_or(shaper.program.clone(), PathBuf::from);
        let mut command = shaper.tool(program);
        command.arg("run").args(arguments.split_whitespace());
        command.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1").env("TZ", "UTC");
        command.env("FAKETIME_TIMESTAMP_FILE", &self.0).env("FAKETIME_NO_CACHE", "1");
        command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        shaper.start_command(command);
        assert!(!shaper.log().contains("LD_PRELOAD"), "install libfaketime: {}", shaper.log());
        self.wait_for_save(shaper);
    }

    /// Moves on to another step, and waits until the daemon has saved the one before.
    #[track_caller]
    pub fn advance(&self, shaper: &Shaper, time: &str) {
        self.set(time);
        self.wait_for_save(shaper);
    }

    #[track_caller]
    fn wait_for_save(&self, shaper: &Shaper) {
        let now = fs::read_to_string(&self.0).unwrap().replace(' ', "T") + "Z";
        wait_until("the history is saved", || {
            shaper.request("GET", "/v1/status", "")["history"]["saved_at"] == now
        });
    }
}
