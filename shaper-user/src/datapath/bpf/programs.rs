//! The eBPF object. Each of its programs is verified when a hook first needs it.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, anyhow, bail};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Map, MapData, RingBuf},
    programs::{ProgramError, SchedClassifier, Xdp},
};
use aya_log::EbpfLogger;
use tokio::io::{Interest, unix::AsyncFd};
use tracing::debug;

use super::{maps, pins::Pins};
use crate::policy::compile::Dimensions;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/shaper.o");

pub type Diagnostics = EbpfLogger<&'static dyn log::Log>;

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// The programs report a sample of their drops.
    pub diagnose: bool,
    pub test_clock: bool,
}

pub struct Programs {
    object: Ebpf,
    /// Whether to hand out the programs that have pools, quotas and queues.
    pub staged: bool,
    pub diagnostics: Option<Diagnostics>,
}

impl Programs {
    /// Makes the maps, or opens those that are pinned.
    pub fn new(dimensions: Dimensions, pins: Option<&Pins>, options: Options) -> Result<Self> {
        let [diagnose, test_clock] = [options.diagnose, options.test_clock].map(u8::from);
        let mut loader = EbpfLoader::new();
        loader
            .btf(None)
            .override_global("DIAGNOSE", &diagnose, true)
            .override_global("USE_TEST_CLOCK", &test_clock, true)
            .override_global("SET_COUNT", &dimensions.sets, true)
            .override_global("MEMO_COUNT", &dimensions.memos, true)
            .map_max_entries("FLOWS", dimensions.sets)
            .map_max_entries("MEMOS", dimensions.memos);
        if let Some(pins) = pins {
            for (map, pin) in maps::pinned(pins, dimensions)? {
                loader.map_pin_path(map, pin);
            }
        }
        let mut object = loader
            .load(OBJECT)
            .context("the kernel refused shaper's maps; try a smaller max_flows")?;
        let diagnostics = options.diagnose.then(|| EbpfLogger::init(&mut object)).transpose()?;
        Ok(Self { object, staged: false, diagnostics })
    }

    /// The map stays with the object too, since programs that are loaded later refer to it.
    pub fn map(&mut self, name: &str) -> Result<&mut Map> {
        self.object.map_mut(name).with_context(|| format!("the eBPF object has no map {name}"))
    }

    /// Another handle on a map of the object.
    pub fn share_map(&mut self, name: &str) -> Result<MapData> {
        let (Map::Array(data) | Map::ArrayOfMaps(data) | Map::RingBuf(data)) = self.map(name)?
        else {
            bail!("map {name} cannot be shared")
        };
        Ok(MapData::from_fd(data.fd().as_fd().try_clone_to_owned()?)?)
    }

    pub fn xdp(&mut self) -> Result<&mut Xdp> {
        let program: &mut Xdp = self.program(&format!("{}_xdp", self.family()))?.try_into()?;
        if program.fd().is_err() {
            program.load().map_err(refusal)?;
        }
        Ok(program)
    }

    pub fn tc(&mut self, egress: bool, bare: bool) -> Result<&mut SchedClassifier> {
        let name = format!(
            "{}_{}{}",
            self.family(),
            if egress { "out" } else { "in" },
            if bare { "_bare" } else { "" }
        );
        self.classifier(&name)
    }

    pub fn divert(&mut self) -> Result<&mut SchedClassifier> {
        self.classifier("shaper_divert")
    }

    fn classifier(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        let program: &mut SchedClassifier = self.program(name)?.try_into()?;
        if program.fd().is_err() {
            program.load().map_err(refusal)?;
        }
        Ok(program)
    }

    fn family(&self) -> &'static str {
        if self.staged { "staged" } else { "shaper" }
    }

    fn program(&mut self, name: &str) -> Result<&mut aya::programs::Program> {
        self.object
            .program_mut(name)
            .with_context(|| format!("the eBPF object has no program {name}"))
    }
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
