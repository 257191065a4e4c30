//! Tells whether a short cut pays on this CPU.
//!
//! To ask a cache or a filter in vain costs a miss of the CPU's cache, as the search behind it does. So
//! while one mostly fails, only some packets ask it. No answer depends on that.

use bytemuck::Zeroable;

const POOR_FROM: u32 = 256;
const ASKS_ONE_IN: u32 = 16;

#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct Score {
    /// Failures less successes, within bounds.
    failures: u32,
    skipped: u32,
}

impl Score {
    pub fn is_worth_asking(&mut self) -> bool {
        self.failures < POOR_FROM || {
            self.skipped = self.skipped.wrapping_add(1);
            self.skipped.is_multiple_of(ASKS_ONE_IN)
        }
    }

    pub fn note(&mut self, has_helped: bool) {
        self.failures = match has_helped {
            true => self.failures.saturating_sub(1),
            false => (self.failures + 1).min(POOR_FROM + ASKS_ONE_IN),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_up_on_what_fails_and_comes_back_to_what_helps() {
        let mut score = Score::zeroed();
        let mut asked = |has_helped| {
            (0..1600)
                .filter(|_| score.is_worth_asking().then(|| score.note(has_helped)).is_some())
                .count()
        };
        assert_eq!([true, false, false, true, true].map(&mut asked), [1600, 340, 100, 1345, 1600]);
    }
}
