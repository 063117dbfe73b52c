//! Numbers the combinations of some axes, so that none has to be stored, and no number changes when an axis grows.

use std::ops::Range;

use apollo_shared::model::ids::AxisId;
use rustc_hash::FxHashMap;

use super::space::has_inner;
use super::{Axes, Point, Space};

/// All combinations of some runs of values, for one value of each outer axis. The last run varies fastest.
#[derive(Clone)]
pub(crate) struct Block {
    start: u64,
    outer: Vec<u32>,
    runs: Vec<Range<u32>>,
    is_superseded: bool,
}

impl Block {
    pub fn size(&self) -> u64 {
        self.runs.iter().fold(1, |size, run| size.saturating_mul(run.len() as u64))
    }

    pub fn numbers(&self) -> Range<u64> {
        self.start..self.start.saturating_add(self.size())
    }
}

/// Axes that are neither nested nor growing make a single block.
#[derive(Clone, Default)]
pub(crate) struct Numbering {
    /// The axes that others here are nested in, and those others.
    outer: Space,
    leaves: Space,
    blocks: Vec<Block>,
    /// The newest block for each position on the outer axes, if there are any such axes.
    newest: FxHashMap<Vec<u32>, usize>,
    has_superseded: bool,
}

impl Numbering {
    /// Numbers the combinations that are known. `space` must have all the axes that its own are nested in.
    pub fn new(axes: &Axes, space: &Space) -> Self {
        let outer = Space::of(space.axes().iter().copied().filter(|&axis| has_inner(axes, axis, space.axes())));
        let mut numbering = Self { leaves: space.without(&outer), outer, ..Self::default() };
        numbering.append(numbering.blocks_at(axes, &numbering.outer, &Point::default(), u64::MAX));
        // Most never grow, and each of a job's steps has one.
        numbering.blocks.shrink_to_fit();
        numbering
    }

    /// One more than the highest number.
    pub fn size(&self) -> u64 {
        self.blocks.last().map_or(0, |block| block.numbers().end)
    }

    /// Stops once the blocks have more than `most` combinations.
    fn blocks_at(&self, axes: &Axes, free: &Space, base: &Point, most: u64) -> Vec<Block> {
        let (mut blocks, mut start) = (Vec::new(), self.size());
        free.visit_while(axes, base, |point| {
            let runs = Vec::from_iter(self.leaves.axes().iter().map(|&leaf| axes.positions(leaf, point)));
            if !runs.iter().any(Range::is_empty) {
                let block = Block { start, outer: point.on_each(self.outer.axes()), runs, is_superseded: false };
                start = blocks.push_mut(block).numbers().end;
            }
            start - self.size() <= most
        });
        blocks
    }

    /// The combinations that have become known with the values of `axis` at `place`, or just over `most` of those.
    pub fn added_by(&self, axes: &Axes, axis: AxisId, place: &Point, most: u64) -> Vec<Block> {
        if !self.outer.has(axis) && !self.leaves.has(axis) {
            return Vec::new();
        }
        self.blocks_at(axes, &self.outer.without(&Space::of(axes.within(axis).iter().copied())), place, most)
    }

    /// Gives the new numbers.
    pub fn append(&mut self, blocks: Vec<Block>) -> Range<u64> {
        let start = self.size();
        for block in blocks {
            if self.outer.has_axes() {
                self.newest.insert(block.outer.clone(), self.blocks.len());
            }
            self.blocks.push(block);
        }
        start..self.size()
    }

    /// The numbers of the combinations that have one of these positions on `axis`.
    pub fn with(&self, axis: AxisId, positions: &Range<u32>) -> Vec<Range<u64>> {
        let place = |space: &Space| space.axes().iter().position(|&own| own == axis);
        let (outer, leaf) = (place(&self.outer), place(&self.leaves));
        let position = |block: &Block| outer.map(|at| block.outer[at]).or(leaf.map(|at| block.runs[at].start));
        let has_one = |block: &&Block| position(block).is_some_and(|position| positions.contains(&position));
        self.blocks.iter().filter(|block| !block.is_superseded).filter(has_one).map(Block::numbers).collect()
    }

    /// Takes out a block that [`Self::with`] has given.
    pub fn supersede(&mut self, numbers: &Range<u64>) {
        let at = self.blocks.partition_point(|block| block.start < numbers.start);
        (self.blocks[at].is_superseded, self.has_superseded) = (true, true);
    }

    fn block_of(&self, number: u64) -> Option<&Block> {
        self.blocks.get(self.blocks.partition_point(|block| block.start <= number).checked_sub(1)?)
    }

    pub fn is_superseded(&self, number: u64) -> bool {
        self.has_superseded && self.block_of(number).is_some_and(|block| block.is_superseded)
    }

    /// The number of the combination that agrees with `point`. `None` if that is not known, or is superseded.
    pub fn number(&self, point: &Point) -> Option<u64> {
        let block = match self.outer.has_axes() {
            true => &self.blocks[*self.newest.get(&point.on_each(self.outer.axes()))?],
            false => self.blocks.last()?,
        };
        let mut leaves = self.leaves.axes().iter().map(|&leaf| point.on(leaf)).zip(&block.runs);
        let within = leaves.try_fold(0, |number: u64, (position, run)| {
            run.contains(&position).then(|| number * run.len() as u64 + u64::from(position - run.start))
        });
        Some(block.start + within.filter(|_| !block.is_superseded)?)
    }

    pub fn point(&self, number: u64) -> Point {
        let mut point = Point::default();
        let Some(block) = self.block_of(number) else { return point };
        self.outer.axes().iter().zip(&block.outer).for_each(|(&axis, &position)| point.set(axis, position));
        let mut rest = number - block.start;
        for (&leaf, run) in self.leaves.axes().iter().zip(&block.runs).rev() {
            point.set(leaf, run.start + (rest % run.len() as u64) as u32);
            rest /= run.len() as u64;
        }
        point
    }
}
