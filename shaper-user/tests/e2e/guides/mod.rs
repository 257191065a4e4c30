//! Follows each guide in `docs/guides` as its reader would, with real traffic between the steps.
//!
//! The files and commands come from the guide's code blocks, so a guide cannot drift from the
//! program. A test fails if it leaves a step out, apart from those in `page::NOT_RUN`.

mod bans;
#[cfg(feature = "fleet")]
mod fleet;
mod host;
mod isp;
mod limit;
mod machine;
mod output;
mod page;
mod router;
mod server;
mod web;
// Tests under this name run in the VMs.
mod stock {
    mod home;
}

use std::{collections::VecDeque, fs, thread};

use self::{machine::Machine, page::Step};

const GUIDES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/guides");

/// The steps that the reader has yet to take.
struct Guide(VecDeque<Step>);

impl Guide {
    fn open(name: &str) -> Self {
        Self(page::steps(&fs::read_to_string(format!("{GUIDES}/{name}.md")).unwrap()).into())
    }

    /// For a guide that offers two ways. Its test has to go both.
    fn without_section(mut self, heading: &str) -> Self {
        let before = self.0.len();
        self.0.retain(|step| step.section != heading);
        assert!(self.0.len() < before, "no steps are under `{heading}`");
        self
    }

    /// Takes the steps up to and including the next one that has `words` in its command or path.
    #[track_caller]
    fn follow_to(&mut self, words: &str, machine: &mut Machine) {
        self.follow_on_each_to(words, std::slice::from_mut(machine));
    }

    #[track_caller]
    fn follow_on_each_to(&mut self, words: &str, machines: &mut [Machine]) {
        let last = self.0.iter().position(|step| step.line.contains(words));
        let last = last.unwrap_or_else(|| panic!("no further step has `{words}`"));
        for step in self.0.drain(..=last) {
            machines.iter_mut().for_each(|machine| machine.take(&step));
        }
    }
}

impl Drop for Guide {
    fn drop(&mut self) {
        let left = Vec::from_iter(self.0.iter().map(|step| &step.line));
        assert!(left.is_empty() || thread::panicking(), "the test has not run {left:?}");
    }
}

#[test]
fn each_guide_can_be_read_and_has_a_test() {
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/guides");
    for file in fs::read_dir(GUIDES).unwrap() {
        let path = file.unwrap().path();
        let name = path.file_stem().unwrap().display();
        let has_test = |folder| fs::exists(format!("{tests}/{folder}/{name}.rs")).unwrap();
        assert!(has_test(".") || has_test("stock"), "{name} has no test");
        assert!(!page::steps(&fs::read_to_string(&path).unwrap()).is_empty());
    }
}

#[test]
#[should_panic(expected = "has not run [\"shaper stats\"]")]
fn a_step_that_is_left_out_fails_the_test() {
    drop(Guide(page::steps("```sh\nsudo shaper top\nsudo shaper stats\n```").into()));
}
