//! Changes and crashes in every order, on the datapath's own allocator and memory.

use shaper_common::abi::{counters::Verdict, id::Id};
use shaper_engine::{
    clock::moment,
    history::periods::Resolution,
    memory::{Lengths, Memory, random_secret, slot_allocator::SlotAllocator},
};
use shaper_policy::{
    Policy,
    compile::{Compiler, Dimensions},
    fixtures::policy_with,
};
use tempfile::TempDir;

use super::*;

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
const NAMES: [&str; 5] = ["ann", "bob", "eve", "rule", "pool"];

struct Host {
    folder: TempDir,
    memory: Memory,
    compiler: Compiler,
    allocator: SlotAllocator,
    history: History,
    view: Option<Arc<View>>,
}

fn id_of(name: &str) -> Id {
    match name {
        "rule" => Id::of_rule(name),
        "pool" => Id::of_pool(name),
        _ => Id::of_subscriber(name),
    }
}

fn policy_of(names: &[&str]) -> Arc<Policy> {
    let mut text = "[[subscribers]]\nfile = 'rows'\n".to_owned();
    let mut rows = "name,addresses,download,upload\n".to_owned();
    for (index, name) in names.iter().enumerate() {
        match *name {
            "rule" | "pool" => text += &format!("[[{name}]]\nname = '{name}'\nrate = '1mbit'\n"),
            _ => rows += &format!("{name},10.0.0.{index},1mbit,1mbit\n"),
        }
    }
    policy_with(&text, &[("rows", &rows)]).into()
}

impl Host {
    fn new() -> Self {
        let (folder, dimensions) =
            (tempfile::tempdir_in("/dev/shm").unwrap(), Dimensions::new(4, 2));
        let lengths = Lengths {
            slots: 64,
            pool_slots: 8,
            node_sets: dimensions.node_sets,
            ..Lengths::default()
        };
        Self {
            history: History::new(folder.path(), folder.path(), None, Unrestored::default()),
            memory: Memory::anonymous(dimensions, lengths).unwrap(),
            compiler: Compiler::new(dimensions, random_secret().unwrap()),
            allocator: SlotAllocator::new(dimensions),
            view: None,
            folder,
        }
    }

    fn switch(&mut self, policy: Arc<Policy>) {
        let allotment = self.allocator.allot(&policy);
        self.allocator.open(&allotment, &self.memory);
        let memory = (self.memory.clone(), allotment.slots);
        let view =
            Arc::new(View::new(policy, Default::default(), memory, &mut self.compiler, moment()));
        self.history.before_switch(&view).unwrap();
        self.history.after_switch(Some(&view));
        self.view = Some(view);
    }

    fn settle(&mut self) {
        self.allocator.keep_only(&self.view.as_ref().unwrap().policy, &self.memory);
    }

    fn crash(&mut self) {
        let (path, last) = (self.folder.path(), self.view.take().map(|it| it.policy.clone()));
        self.history = History::new(path, path, last, Unrestored::default());
        self.allocator = SlotAllocator::read(&self.memory, self.compiler.dimensions);
    }

    /// Tells whether the policy has the name.
    fn pass(&self, name: &str, packets: u64) -> bool {
        let view = self.view.as_ref().unwrap();
        let account = accounts::Account::all(view).find(|it| it.id == id_of(name));
        match account {
            Some(it) if name == "pool" => self.memory.pools[it.slot].bucket.passed.add(packets, 0),
            Some(it) => self.memory.tally(it.slot, Verdict::Pass.into()).add(packets, 0),
            None => {}
        }
        account.is_some()
    }

    fn counted(&self) -> BTreeMap<String, u64> {
        let window = Window { resolution: Resolution::STEPS, since: 0, until: i64::MAX };
        let rows = self.history.totals(window, NOW).unwrap();
        let labels = self.history.labels(rows.iter().map(|it| it.id)).unwrap();
        rows.iter().map(|it| (labels[&it.id].name.clone(), it.totals.0[0])).collect()
    }
}

#[test]
fn every_packet_is_counted_once_under_its_name() {
    for seed in 0..12 {
        let (mut host, mut random, mut sent) =
            (Host::new(), fastrand::Rng::with_seed(seed), BTreeMap::new());
        host.switch(policy_of(&NAMES));
        for step in 0..80 {
            let names = Vec::from_iter(NAMES.into_iter().filter(|_| random.bool()));
            match random.u8(..8) {
                0 => host.history.save(NOW).unwrap(),
                1 | 2 => {
                    if random.bool() {
                        host.crash();
                    }
                    host.switch(policy_of(&names));
                    // A change that is undone, or cut short by a crash, never settles.
                    if random.u8(..3) > 0 {
                        host.settle();
                    }
                }
                _ => {
                    let packets = random.u64(1..4);
                    for name in names.into_iter().filter(|name| host.pass(name, packets)) {
                        *sent.entry(name.to_owned()).or_default() += packets;
                    }
                }
            }
            assert_eq!(host.counted(), sent, "seed {seed}, step {step}");
        }
        host.settle();
        host.history.save(NOW).unwrap();
        assert!(!host.folder.path().join("departures").exists());
    }
}
