//! A daemon in a time namespace keeps the kernel's time.

use nix::sys::signal::{SIGKILL, SIGTERM};
use shaper_lab::{frame::Frame, net::Pair, shaper::Shaper, traffic::Wire, wait_until};

use crate::shaper;

const YEAR: i64 = 365 * 86_400;

/// `offsets` are the seconds by which its monotonic and its boot clock are ahead.
fn start_shifted(shaper: &mut Shaper, [monotonic, boot]: [i64; 2]) {
    let mut command = shaper.tool("unshare");
    command.args(["--time", &format!("--monotonic={monotonic}"), &format!("--boottime={boot}")]);
    command.arg(&shaper.program).args(["run", "--config", "policy.toml"]);
    shaper.start_command(command);
}

#[test]
#[ignore = "needs root"]
fn buckets_quotas_and_deadlines_hold_under_any_offset() {
    let pair = Pair::create();
    let (mut shaper, wire) = (shaper(&pair.receiver), Wire::open(&pair.sender, "eth0"));
    shaper.write_policy(
        "[[rule]]\nname = 'bucket'\ndport = 1\nrate = '1/hour'\ncapacity = 9\n\
         [[rule]]\nname = 'quota'\ndport = 2\nper = 'src'\nquota = '10kB/7d'",
    );
    let remaining = |shaper: &Shaper| shaper.json("quota show")["quotas"][0]["remaining"].clone();
    start_shifted(&mut shaper, [YEAR, 0]);
    wire.repeat(&Frame::default().to_port(1), 12);
    wire.repeat(&Frame::default().to_port(2), 30);
    shaper.ok("set quota --dport 2,3 --for 10min");

    for offsets in [[0, YEAR], [2 * YEAR, 3 * YEAR], [-1, -1]] {
        shaper.stop(SIGKILL);
        start_shifted(&mut shaper, offsets);
        let left = shaper.json("status")["temporary"][0]["seconds_left"].as_f64().unwrap();
        assert!((300.0..600.0).contains(&left), "{left}");
        assert_eq!(remaining(&shaper), 7000);
        let flows = shaper.json("flows");
        assert_eq!(flows["flows"][0]["rule"], "bucket", "{flows}");
    }
    wire.repeat(&Frame::default().to_port(1), 1);
    assert_eq!(shaper.settled("bucket", 13), [10, 3]);
    shaper.ok("set bucket --rate 1/min --for 100ms");
    wait_until("the short change ends", || {
        shaper.json("status")["temporary"].as_array().unwrap().len() == 1
    });

    shaper.stop(SIGTERM);
    start_shifted(&mut shaper, [YEAR, YEAR]);
    assert_eq!(remaining(&shaper), 7000);
}
