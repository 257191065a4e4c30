//! The eBPF object. Each of its programs is verified when a hook first needs it, with only the
//! [`Features`] that the policy uses.

use std::{os::fd::AsRawFd, thread};

use anyhow::{Context, Result, anyhow, bail};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, IterableMap, Map, MapData, MapType, RingBuf},
    programs::{Program, ProgramError, RawTracePoint, SchedClassifier, Xdp},
};
use aya_log::EbpfLogger;
use shaper_common::{
    abi::{
        ban::STRIKE_PAGES,
        compiled_policy::MAX_POLICY_PAGES,
        connection::MAX_CONNECTION_PAGES,
        counters::MAX_PLANES,
        cpu::CpuState,
        defence::MAX_SOURCE_PAGES,
        flows::Set,
        side::Direction,
        state::{
            FRAGMENT_SLOTS, FragmentSlot, HostState, MAX_NODE_PAGES, MAX_PAGES, MAX_POOL_PAGES,
        },
        time::{TICKS_PER_NS, Ticks},
    },
    features::Features,
};
use shaper_engine::clock;
use shaper_policy::compile::Dimensions;
use tokio::io::{Interest, unix::AsyncFd};
use tracing::debug;

use super::{
    pinned::{Pinned, Shape, duplicate},
    sys,
};
use crate::host::{self, btf};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/shaper.o");

/// The programs for devices with an Ethernet header. A pair is by direction.
pub const XDP: &str = "shaper_xdp";
pub const BYPASS: &str = "shaper_bypass";
pub const LIMITERS: [&str; 2] = ["shaper_in", "shaper_out"];
const FOLLOWERS: [&str; 2] = ["shaper_ack_in", "shaper_ack_out"];

pub type Diagnostics = EbpfLogger<&'static dyn log::Log>;

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// The programs report a sample of their drops.
    pub diagnose: bool,
    pub test_clock: bool,
}

pub struct Programs {
    object: Ebpf,
    /// The features of the programs that are handed out.
    features: Features,
    /// The part of those that the options have asked for.
    own_features: Features,
    pub diagnostics: Option<Diagnostics>,
}

impl Programs {
    /// Makes the maps, or opens those that are pinned.
    pub fn new(dimensions: Dimensions, pinned: &Pinned, options: Options) -> Result<Self> {
        let mut loader = EbpfLoader::new();
        loader
            .btf(None)
            .override_global("SET_COUNT", &dimensions.sets, true)
            .override_global("MATCH_COUNT", &dimensions.matches, true)
            .map_max_entries("FLOWS", dimensions.sets)
            .map_max_entries("CPUS", dimensions.cpus)
            .map_max_entries("MATCHES", dimensions.matches);
        let lasting = lasting_maps(dimensions);
        for (map, name, shape) in &lasting {
            if let Some((_, pin)) = pinned.open(name, *shape)?.zip(pinned.path(name)) {
                loader.map_pin_path(map, pin);
            }
        }
        let mut object = loader
            .load(OBJECT)
            .context("the kernel refused shaper's maps; try a smaller max_flows")?;
        // Reading the object takes some 30 MB, which would lie idle below the tables of a large policy.
        host::trim_heap();
        let diagnostics = options.diagnose.then(|| EbpfLogger::init(&mut object)).transpose()?;
        let asked =
            [(options.diagnose, Features::DIAGNOSTICS), (options.test_clock, Features::TEST_CLOCK)];
        let own_features =
            asked.iter().filter(|it| it.0).fold(Features::ALWAYS, |all, it| all | it.1);
        let mut programs = Self { object, features: Features::ALWAYS, own_features, diagnostics };
        programs.fit(Features::ALWAYS)?;
        for name in ["GENERATION", "HOST"] {
            let map = programs.share_map(name)?;
            programs.rebind(&format!(".bss.{name}"), &map)?;
        }
        for (map, name, _) in &lasting {
            pinned.keep(name, &programs.share_map(map)?)?;
        }
        Ok(programs)
    }

    pub fn features(&self) -> Features {
        self.features
    }

    /// From now on, hands out programs with just these features. Tells whether they are other
    /// programs than before. Those on a hook keep running.
    pub fn fit(&mut self, features: Features) -> Result<bool> {
        let features = features | self.own_features;
        if features == self.features {
            return Ok(false);
        }
        if features.has(Features::CGROUPS_IN) && !self.features.has(Features::CGROUPS_IN) {
            let failure =
                "cannot tell the cgroup of an incoming packet; give such rules direction `egress`";
            let offsets = bytemuck::cast::<_, [u32; 5]>(btf::kernel_offsets().context(failure)?);
            Array::<_, [u32; 5]>::try_from(self.map("OFFSETS")?)?.set(0, offsets, 0)?;
        }
        self.rebind(".rodata.features", sys::constant(features.0)?.map())?;
        self.features = features;
        self.unload()?;
        Ok(true)
    }

    /// From now on, hands out new copies of the programs. Those on a hook keep running.
    pub fn unload(&mut self) -> Result<()> {
        for (_, program) in self.object.programs_mut().filter(|(_, it)| it.fd().is_ok()) {
            match program {
                Program::Xdp(program) => program.unload()?,
                Program::RawTracePoint(_) => {}
                other => <&mut SchedClassifier>::try_from(other)?.unload()?,
            }
        }
        Ok(())
    }

    /// By the programs' clock.
    pub fn now(&mut self) -> Result<Ticks> {
        if !self.features.has(Features::TEST_CLOCK) {
            return Ok(clock::now());
        }
        Ok(Array::<_, u64>::try_from(self.map("CLOCK_NS")?)?.get(&0, 0)? * TICKS_PER_NS)
    }

    /// The map stays with the object too, since programs that are loaded later refer to it.
    pub fn map(&mut self, name: &str) -> Result<&mut Map> {
        self.object.map_mut(name).with_context(|| format!("the eBPF object has no map {name}"))
    }

    /// Another handle on a map of the object.
    pub fn share_map(&mut self, name: &str) -> Result<MapData> {
        let (Map::Array(data) | Map::ArrayOfMaps(data) | Map::HashMap(data) | Map::RingBuf(data)) =
            self.map(name)?
        else {
            bail!("map {name} cannot be shared")
        };
        duplicate(data)
    }

    /// Verifies these side by side, since each takes a few tenths of a second. A refusal is left for
    /// whoever asks for that program.
    pub fn prepare(&mut self, wanted: &[&str]) {
        let programs = self.object.programs_mut();
        let missing = programs.filter(|(name, it)| wanted.contains(name) && it.fd().is_err());
        thread::scope(|scope| {
            for (_, program) in missing {
                scope.spawn(|| match program {
                    Program::Xdp(program) => program.load().ok(),
                    other => <&mut SchedClassifier>::try_from(other).and_then(|it| it.load()).ok(),
                });
            }
        });
    }

    pub fn xdp(&mut self) -> Result<&mut Xdp> {
        self.xdp_named(XDP)
    }

    /// It forwards between the ports of a bridge.
    pub fn bypass(&mut self) -> Result<&mut Xdp> {
        self.xdp_named(BYPASS)
    }

    /// Starts or stops the count of the frames that redirects lose.
    pub fn trace_losses(&mut self, is_wanted: bool) -> Result<()> {
        for (name, tracepoint) in
            [("shaper_refused", "xdp_redirect_err"), ("shaper_unsent", "xdp_devmap_xmit")]
        {
            let program: &mut RawTracePoint = self.program(name)?.try_into()?;
            if program.fd().is_ok() {
                program.unload()?;
            }
            if is_wanted {
                program.load().map_err(refusal)?;
                program.attach(tracepoint)?;
            }
        }
        Ok(())
    }

    pub fn tc(&mut self, direction: Direction, bare: bool) -> Result<&mut SchedClassifier> {
        let names = if bare { ["shaper_in_bare", "shaper_out_bare"] } else { LIMITERS };
        self.classifier(names[direction])
    }

    /// It follows connections and lowers TCP's windows, but applies no rule.
    pub fn follower(&mut self, direction: Direction, bare: bool) -> Result<&mut SchedClassifier> {
        let names = if bare { ["shaper_ack_in_bare", "shaper_ack_out_bare"] } else { FOLLOWERS };
        self.classifier(names[direction])
    }

    pub fn divert(&mut self) -> Result<&mut SchedClassifier> {
        self.classifier("shaper_divert")
    }

    pub fn xdp_named(&mut self, name: &str) -> Result<&mut Xdp> {
        let program: &mut Xdp = self.program(name)?.try_into()?;
        if program.fd().is_err() {
            program.load().map_err(refusal)?;
        }
        Ok(program)
    }

    pub fn classifier(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        let program: &mut SchedClassifier = self.program(name)?.try_into()?;
        if program.fd().is_err() {
            program.load().map_err(refusal)?;
        }
        Ok(program)
    }

    fn rebind(&mut self, section: &str, map: &MapData) -> Result<()> {
        let Map::Array(globals) = self.map(section)? else { bail!("{section} is no array") };
        Ok(sys::rebind(globals, map)?)
    }

    fn program(&mut self, name: &str) -> Result<&mut Program> {
        self.object
            .program_mut(name)
            .with_context(|| format!("the eBPF object has no program {name}"))
    }
}

/// The maps of the object that are pinned, with the names of their pins.
fn lasting_maps(dimensions: Dimensions) -> [(&'static str, String, Shape); 19] {
    let named = |map: &'static str, shape| (map, map.to_lowercase(), shape);
    [
        named("GENERATION", Shape::array::<u64>(1)),
        named("POLICIES", Shape::of_maps(MAX_POLICY_PAGES)),
        named("RULES", Shape::of_maps(MAX_PAGES)),
        named("COUNTERS", Shape::of_maps(MAX_PLANES * MAX_PAGES)),
        named("POOLS", Shape::of_maps(MAX_POOL_PAGES)),
        named("DEFENDERS", Shape::of_maps(MAX_POOL_PAGES)),
        named("FLOODS", Shape::of_maps(1)),
        named("MEASUREMENTS", Shape::of_maps(1)),
        named("NODES", Shape::of_maps(MAX_NODE_PAGES)),
        named("CONNECTIONS", Shape::of_maps(MAX_CONNECTION_PAGES)),
        named("QUOTAS", Shape::of_maps(32)),
        named("SOURCES", Shape::of_maps(MAX_SOURCE_PAGES + STRIKE_PAGES)),
        named("BANS", Shape::of_maps(2)),
        named("FILTERS", Shape::of_maps(2)),
        named("CPUS", Shape::array::<CpuState>(dimensions.cpus)),
        named("HOST", Shape::array::<HostState>(1)),
        named("FRAGMENTS", Shape::array::<FragmentSlot>(FRAGMENT_SLOTS)),
        named("INTERFACES", Shape { kind: MapType::Hash, entries: None, ..Shape::array::<u32>(0) }),
        ("FLOWS", format!("flows-{}", dimensions.sets), Shape::array::<Set>(dimensions.sets)),
    ]
}

fn refusal(error: ProgramError) -> anyhow::Error {
    let ProgramError::LoadError { io_error, verifier_log } = error else { return error.into() };
    verifier_log.to_string().lines().for_each(|line| debug!("verifier: {line}"));
    anyhow!(
        "the kernel refused shaper's program: {io_error}; run `shaper doctor`, or add -v for the verifier's log"
    )
}

/// Lets tokio wait for a ring buffer.
pub fn watch_readable<R: Ring>(ring: R) -> Result<AsyncFd<R>> {
    // SAFETY: the ring owns its descriptor, and neither closes nor changes it.
    Ok(unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) }
        .map_err(std::io::Error::from)?)
}

/// The readers of the programs' ring buffers.
pub trait Ring: AsRawFd {}
impl Ring for Diagnostics {}
impl Ring for RingBuf<MapData> {}
