//! An unban outlasts a disk that cannot take it.

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::json;
use shaper_lab::{disk::SmallDisk, frame::Frame, net::Pair};

use super::{RULES, addresses, are_banned, offend};
use crate::shaper;

#[test]
#[ignore = "needs root"]
fn an_unban_on_a_full_disk_holds_however_the_daemon_ends() {
    for (signal, loses_maps) in [(SIGTERM, false), (SIGKILL, false), (SIGKILL, true)] {
        let pair = Pair::create();
        let mut shaper = shaper(&pair.receiver);
        let disk = SmallDisk::mount(shaper.path("data"), 16 << 20);
        shaper.start_with(RULES);
        offend(&pair, 3);
        shaper.settled("trap", 3);
        // So many that the database needs new pages to lose them.
        let list = (1000..6000).map(|it| format!("{}\n", Frame::from_source(it).src));
        shaper.write("list", String::from_iter(list));
        shaper.ok("ban --file list");
        shaper.ok("ban 10.0.0.1 10.0.0.2 --reason mine");
        shaper.ok("ban 10.0.0.2 --keep-longer --reason jail");

        disk.fill();
        shaper.write(
            "more",
            String::from_iter((0..20_000).map(|it| format!("2001:db8:9::{it:x}\n"))),
        );
        assert!(shaper.json("ban --file more")["warnings"].to_string().contains("not outlast"));
        assert_eq!(shaper.json("unban --file list 10.0.0.1 10.0.0.3")["warnings"], json!([]));
        shaper.ok("unban 10.0.0.2 --reason jail");
        assert!(shaper.ok("status").contains("cannot save the bans"));
        shaper.stop(signal);
        if loses_maps {
            // As a reboot does. With no policy to go by, `detach` saves nothing.
            std::fs::remove_file(shaper.path("run/state/policy.json")).unwrap();
            shaper.ok("detach");
        }

        disk.empty();
        shaper.start("--config policy.toml");
        let frames = [1, 2, 3, 1000].map(Frame::from_source);
        assert_eq!(are_banned(&pair, &shaper, frames), [false, true, false, false], "{signal}");
        assert_eq!(shaper.json("bans 10.0.0.0/8")["ban_count"], 1);

        // Nor does the unban lift a later ban at the next start.
        shaper.ok("unban --file more");
        shaper.ok("ban 10.0.0.1");
        assert!(shaper.stop(SIGTERM).success());
        shaper.start("--config policy.toml");
        assert_eq!(addresses(&shaper), ["10.0.0.1", "10.0.0.2"]);
    }
}
