//! Puts a compiled policy in force. It is written into the buffer that no packet reads, and then one
//! word turns all packets to that buffer.

use std::sync::atomic::{Ordering::Release, fence};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, Map, MapData};
use shaper_common::{
    abi::{
        compiled_policy::{BLOCKS_PER_PAGE, Block, Generation, Header, MAX_BLOCKS},
        word::Word,
    },
    features::Features,
};
use shaper_policy::compile::size::LIMIT_MIB;

use super::{pages::Pages, pinned::Pinned, programs::Programs};

pub type SharedBlock = [Word; size_of::<Block>() / 8];

pub struct PolicyBuffers {
    pages: Pages<SharedBlock>,
    in_force: Array<MapData, u64>,
}

impl PolicyBuffers {
    pub fn open(programs: &mut Programs, pinned: &Pinned) -> Result<Self> {
        let pages =
            Pages::open((programs.share_map("POLICIES")?, 0), BLOCKS_PER_PAGE, pinned, "policies")?;
        // The last daemon may have died before the last packet left the other buffer.
        pages.wait_for_programs()?;
        Ok(Self { pages, in_force: Map::Array(programs.share_map("GENERATION")?).try_into()? })
    }

    /// The header of the policy in force and the features that it uses, if there is one.
    pub fn in_force(&self) -> Result<Option<(Header, Features)>> {
        let generation @ 1.. = self.in_force.get(&0, 0)? else { return Ok(None) };
        let read = |index| self.block(Generation(generation), index).each_ref().map(Word::get);
        let header: Header = bytemuck::cast(read(0));
        let features = Features::of(&header, read);
        Ok(Some((header, features)))
    }

    /// Returns once no packet can see the policy before.
    pub fn publish(&mut self, blocks: &[Block]) -> Result<()> {
        ensure!(
            blocks.len() <= MAX_BLOCKS as usize,
            "the policy compiles to more than the limit of {LIMIT_MIB} MiB: shorten its address lists"
        );
        let len = Generation::BUFFERS * (blocks.len() as u32).next_multiple_of(BLOCKS_PER_PAGE);
        self.pages.grow_to(len).context("the kernel has no room for the policy")?;
        let next = Generation(self.in_force.get(&0, 0)? + 1);
        for (block, index) in blocks.iter().zip(0..) {
            self.block(next, index).iter().zip(block).for_each(|(word, value)| word.set(*value));
        }
        fence(Release);
        self.in_force.set(0, next.0, 0).context("the kernel refused the policy")?;
        self.wait_for_programs()
    }

    pub fn wait_for_programs(&self) -> Result<()> {
        self.pages.wait_for_programs()
    }

    fn block(&self, generation: Generation, index: u32) -> &SharedBlock {
        let (page, offset) = generation.place_of(index);
        &self.pages.mapped.pages[page as usize][offset as usize]
    }
}
