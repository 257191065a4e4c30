//! An ISP's subscribers under a tree of nodes.

use shaper_lab::{
    isp::{self, Isp},
    net::Pair,
    shaper::Shaper,
};

use crate::{
    Bench,
    daemon::{bytes_in_maps_since, map_sizes},
    median, percentile, seconds, table,
};

const NODES: u32 = 500;
const CHANGES: u32 = 100;
const FLAT: &str = "[[subscribers]]\nfile = 'ShapedDevices.csv'";

pub fn loading_and_changing(bench: &Bench) {
    let sizes = match bench.number("subscribers") {
        Some(count) => vec![(count as u32, NODES)],
        None => vec![(20_000, NODES), (100_000, 0), (100_000, NODES)],
    };
    let (loads, changes): (Vec<_>, Vec<_>) =
        sizes.into_iter().map(|(subscribers, nodes)| measure(bench, subscribers, nodes)).unzip();
    table(
        "An ISP's files; a reload changes 2% of the rows",
        "subscribers|nodes|check, ms|start, ms|reload, ms|resident MB|peak resident MB|maps, MB",
        loads,
    );
    table(
        &format!(
            "One live change, as a whole command: the median and the slowest of {CHANGES}, in ms"
        ),
        "subscribers|nodes|subscriber add|add --replace|set|subscriber remove",
        changes,
    );
    table(
        &format!("Everybody has one plan: the median and the slowest of {CHANGES}, in ms"),
        "subscribers|nodes|set plan:NAME|the same with --for",
        [change_a_plan(bench, bench.number("subscribers").unwrap_or(100_000) as u32)],
    );
}

fn change_a_plan(bench: &Bench, subscribers: u32) -> String {
    let pair = Pair::create();
    let mut shaper = bench.shaper(&pair.receiver);
    Isp { subscribers: 0, nodes: NODES, bottlenecks: Vec::new() }.write(&shaper, 0);
    let rows = (0..subscribers).map(|n| format!("c{n},{},node-{}\n", Isp::address(n), n % NODES));
    shaper.write("ShapedDevices.csv", format!("name,ip,pool\n{}", String::from_iter(rows)));
    let plan = "[[plan]]\nname = 'home'\ndownload = '50mbit'\nupload = '10mbit'";
    shaper.write_policy(&format!("{}\nplan = 'home'\n{plan}", isp::SECTION));
    shaper.start("--config policy.toml");
    let times = ["--download", "--for 1h --upload"]
        .map(|flags| time_changes(&shaper, |n| format!("set plan:home {flags} {}mbit", 60 + n)));
    format!("{subscribers}|{NODES}|{}", times.join("|"))
}

fn time_changes(shaper: &Shaper, command: impl Fn(u32) -> String) -> String {
    let times = Vec::from_iter((0..CHANGES).map(|n| 1e3 * seconds(|| shaper.ok(&command(n)))));
    format!("{:.0}, {:.0}", median(times.clone()), percentile(99, times))
}

fn measure(bench: &Bench, subscribers: u32, nodes: u32) -> (String, String) {
    let (pair, maps) = (Pair::create(), map_sizes());
    let mut shaper = bench.shaper(&pair.receiver);
    let isp = Isp { subscribers, nodes: NODES, bottlenecks: Vec::new() };
    isp.write(&shaper, 0);
    shaper.write_policy(if nodes > 0 { isp::SECTION } else { FLAT });
    let check = median((0..3).map(|_| seconds(|| shaper.ok("check policy.toml"))));
    let start = seconds(|| shaper.start("--config policy.toml"));
    let reload = median((1..=6).map(|edition| {
        isp.write(&shaper, edition);
        seconds(|| shaper.ok("apply policy.toml"))
    }));
    // The daemon hands freed memory back once a second.
    std::thread::sleep(std::time::Duration::from_secs(2));
    let [resident, peak] = ["VmRSS", "VmHWM"].map(|field| shaper.memory(field) as f64);
    let figures = [check * 1e3, start * 1e3, reload * 1e3].into_iter();
    let figures = figures.chain([resident, peak, bytes_in_maps_since(&maps)].map(|it| it / 1e6));
    let load = Vec::from_iter(figures.map(|figure| format!("{figure:.0}")));

    let plan = |round: u32| {
        let parent = if nodes > 0 { format!("--parent-node node-{round}") } else { String::new() };
        format!("--download 30mbit --upload 3mbit --min-download 10kbit {parent}")
    };
    // The rows are at even places, spread over the file.
    let row = |round: u32| (subscribers / CHANGES * round).next_multiple_of(2) % subscribers;
    let commands: [&dyn Fn(u32) -> String; 4] = [
        &|n| {
            format!(
                "subscriber add new{n} --addresses 100.127.0.{n},2001:db8:ff:{n}::/64 {}",
                plan(n)
            )
        },
        &|n| format!("subscriber add new{n} --replace --addresses 100.127.1.{n} {}", plan(n)),
        &|n| format!("set c{} --download 31mbit", row(n)),
        &|n| format!("subscriber remove c{}", row(n)),
    ];
    let changes = commands.map(|command| time_changes(&shaper, command));
    let size = format!("{subscribers}|{nodes}");
    (format!("{size}|{}", load.join("|")), format!("{size}|{}", changes.join("|")))
}
