//! `shaper flowspec`, which ExaBGP runs. Commands go to standard output, and its answers come on
//! standard input.

mod announcer;
mod route;

use std::{
    io::stdin,
    sync::mpsc::{TryRecvError, channel},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use shaper_engine::report::attacks::Attacks;
use shaper_policy::syntax::quantity::{Rate, Time};

use self::announcer::{Announcer, Step};
use super::{
    Global,
    output::{print, say},
};
use crate::api::{AttackQuery, client::Request};

const PERIOD: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Arguments {
    /// Announce the signatures of an attack while it is above this rate, in bits or packets
    #[arg(long, value_name = "RATE")]
    above: Rate,
    /// Keep a route for this long after its attack; it doubles, up to an hour, each time that the attack is back
    #[arg(long, value_name = "TIME", default_value = "10s")]
    hold: Time,
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let (answer, answers) = channel();
        thread::spawn(move || {
            stdin().lines().map_while(Result::ok).try_for_each(|it| answer.send(it))
        });
        let (mut announcer, mut failure) = (Announcer::new(self.above, self.hold.0), None);
        let request = Request::get("attacks").query(&AttackQuery { last: Some(0) })?;
        loop {
            // The daemon may restart, and ExaBGP gives up on a process that keeps ending.
            let attacks = global.ask::<Attacks>(request.clone()).map_err(|why| format!("{why:#}"));
            if let Some(why) = attacks.as_ref().err().filter(|why| failure.as_ref() != Some(*why)) {
                say(format!("warning: {why}"));
            }
            failure = attacks.as_ref().err().cloned();
            carry_out(announcer.follow(&attacks.unwrap_or_default().attacks, Instant::now()))?;
            thread::sleep(PERIOD);
            loop {
                match answers.try_recv() {
                    Ok(answer) if answer.starts_with("error") => {
                        say(format!("warning: ExaBGP has refused a command, and says `{answer}`"));
                    }
                    Ok(_) => {}
                    // Nothing but ExaBGP's end closes a pipe, and /dev/null is closed from the start.
                    Err(TryRecvError::Disconnected) if is_piped() => {
                        return carry_out(announcer.withdraw_all());
                    }
                    Err(_) => break,
                }
            }
        }
    }
}

fn is_piped() -> bool {
    use nix::sys::stat::{SFlag, fstat};
    fstat(stdin()).is_ok_and(|it| it.st_mode & SFlag::S_IFMT.bits() == SFlag::S_IFIFO.bits())
}

fn carry_out(steps: Vec<Step>) -> Result<()> {
    steps.into_iter().try_for_each(|step| match step {
        Step::Announce(route) => print(format!("announce {route}")),
        Step::Withdraw(route) => print(format!("withdraw {route}")),
        Step::Refuse(why) => {
            say(format!("warning: {why}"));
            Ok(())
        }
    })
}
