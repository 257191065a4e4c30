//! Puts an image in force. It is written into the bank that no packet reads, and then one word turns
//! all packets to that bank.

use std::sync::atomic::{Ordering::Release, fence};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, Map, MapData};
use shaper_common::abi::{
    compiled_policy::{BLOCKS_PER_PAGE, Block, Generation, Header, MAX_BLOCKS},
    word::Word,
};

use super::{pages::Pages, pins::Pins, programs::Programs};

const WORDS: usize = size_of::<Block>() / 8;

pub struct PolicyBuffers {
    pages: Pages<[Word; WORDS], WORDS>,
    in_force: Array<MapData, u64>,
}

impl PolicyBuffers {
    pub fn open(programs: &mut Programs, pins: Option<&Pins>) -> Result<Self> {
        let pins = pins.map(|pins| (pins.maps(), "images"));
        let pages = Pages::open(programs.share_map("IMAGES")?, BLOCKS_PER_PAGE, pins)?;
        // The last daemon may have died before the last packet left the other bank.
        pages.wait_for_programs()?;
        Ok(Self { pages, in_force: Map::Array(programs.share_map("GENERATION")?).try_into()? })
    }

    pub fn header_in_force(&self) -> Result<Option<Header>> {
        let (page, offset) = Generation(self.in_force.get(&0, 0)?).place_of(0);
        let block = self.pages.regions.get(page as usize).map(|page| &page[offset as usize]);
        Ok(block.map(|words| bytemuck::cast(words.each_ref().map(Word::get))))
    }

    /// Returns once no packet can see the image before.
    pub fn publish(&mut self, image: &[Block]) -> Result<()> {
        ensure!(
            image.len() <= MAX_BLOCKS as usize,
            "the policy compiles to more than the limit of {} MiB: shorten its address lists",
            (MAX_BLOCKS as usize * size_of::<Block>()) >> 20
        );
        let pages = Generation::BANKS * (image.len() as u32).div_ceil(BLOCKS_PER_PAGE);
        self.pages.grow_to(pages).context("the kernel has no room for the policy")?;
        let next = Generation(self.in_force.get(&0, 0)? + 1);
        for (block, index) in image.iter().zip(0..) {
            let (page, offset) = next.place_of(index);
            let words = &self.pages.regions[page as usize][offset as usize];
            words.iter().zip(block).for_each(|(word, value)| word.set(*value));
        }
        fence(Release);
        self.in_force.set(0, next.0, 0).context("the kernel refused the policy")?;
        self.pages.wait_for_programs()
    }
}
