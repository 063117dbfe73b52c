//! The ledger's records of all hosts, and the blocks that their ids fall into. It holds nothing from hosts' reports.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use apollo_shared::model::ids::HostId;
use apollo_shared::stored::record::{HostRecord, Presence};

use crate::sizes::{Size, Sizes};

/// A range of host ids, named by the first. Any of its hosts can be a relay for the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Block(HostId);

#[derive(Clone, Debug)]
pub struct Roster {
    block: u32,
    records: BTreeMap<HostId, Arc<HostRecord>>,
    /// How many hosts have not been forgotten.
    pub(crate) remembered: u32,
    /// How many of those are not temporary.
    pub(crate) lasting: u32,
    /// How many hosts are present, in each block that has any.
    blocks: BTreeMap<Block, u32>,
    /// The sizes of the hosts that take work.
    pub(crate) sizes: Sizes,
}

fn is_present(record: &HostRecord) -> bool {
    !record.is_gone() && !record.is_forgotten
}

impl Roster {
    pub fn new(block: u32) -> Self {
        let (records, blocks, sizes) = Default::default();
        Self { block: block.max(1), records, remembered: 0, lasting: 0, blocks, sizes }
    }

    pub fn is_news(&self, record: &HostRecord) -> bool {
        self.get(record.id).is_none_or(|known| known.version < record.version)
    }

    pub fn insert(&mut self, record: Arc<HostRecord>) {
        let (block, before) = (self.block_of(record.id), self.records.insert(record.id, record.clone()));
        let change = |count: u32, is_counted: fn(&HostRecord) -> bool| {
            count + u32::from(is_counted(&record)) - u32::from(before.as_deref().is_some_and(is_counted))
        };
        self.remembered = change(self.remembered, |record| !record.is_forgotten);
        self.lasting = change(self.lasting, |record| !record.is_forgotten && !record.is_temporary());
        let present = change(self.blocks.remove(&block).unwrap_or(0), is_present);
        self.blocks.extend((present > 0).then_some((block, present)));
        let size = |record: &HostRecord| record.takes_work().then(|| Size::of(record));
        self.sizes.replace(before.as_deref().and_then(size), size(&record));
        if record.presence == Presence::Dropped {
            self.records.remove(&record.id);
        }
    }

    /// Whether there are too many hosts for each to talk to every other.
    pub fn is_large(&self) -> bool {
        self.remembered > self.block
    }

    pub fn get(&self, id: HostId) -> Option<&Arc<HostRecord>> {
        self.records.get(&id)
    }

    pub fn records(&self) -> impl Iterator<Item = &Arc<HostRecord>> {
        self.records.values()
    }

    /// All records, in a cyclic order that starts at a position chosen by `salt`.
    pub(crate) fn records_from(&self, salt: u64) -> impl Iterator<Item = &Arc<HostRecord>> {
        let block = self.blocks_from(salt).next().map_or(0, |Block(first)| first.0);
        let first = HostId(block.saturating_add((salt >> 32) as u32 % self.block));
        self.records.range(first..).chain(self.records.range(..first)).map(|(_, record)| record)
    }

    /// The blocks with a host present, in a cyclic order that starts at a position chosen by `salt`.
    pub(crate) fn blocks_from(&self, salt: u64) -> impl Iterator<Item = Block> {
        self.blocks.keys().copied().cycle().skip(salt as usize % self.blocks.len().max(1)).take(self.blocks.len())
    }

    pub fn block_of(&self, id: HostId) -> Block {
        Block(HostId(id.0 - self.place_of(id)))
    }

    /// The host's position within its block. Host ids start at one.
    pub(crate) fn place_of(&self, id: HostId) -> u32 {
        id.0.saturating_sub(1) % self.block
    }

    pub(crate) fn block_count(&self) -> usize {
        self.blocks.len()
    }

    pub(crate) fn count(&self, block: Block) -> u32 {
        self.blocks.get(&block).copied().unwrap_or(0)
    }

    pub fn ids(&self, Block(first): Block) -> Range<HostId> {
        first..HostId(first.0.saturating_add(self.block))
    }

    /// The block's hosts that are present.
    pub fn members(&self, block: Block) -> impl Iterator<Item = &Arc<HostRecord>> + Clone {
        self.records.range(self.ids(block)).map(|(_, record)| record).filter(|record| is_present(record))
    }

    /// The hosts of the block whose positions are set in the bit mask `places`.
    pub fn at_places(&self, Block(first): Block, places: u64) -> impl Iterator<Item = HostId> + use<> {
        let lowest_first = std::iter::successors(Some(places), |left| Some(left & left.wrapping_sub(1)));
        let places = lowest_first.take_while(|&left| left != 0).map(u64::trailing_zeros);
        places.map(move |place| HostId(first.0.saturating_add(place)))
    }

    /// The block whose relays are the host's gateways to the ledger's leader: one of the first `most`. `None` unless there
    /// are more blocks than that.
    pub fn gateway_block(&self, id: HostId, most: usize) -> Option<Block> {
        let (own, first_other) = (self.block_of(id), *self.blocks.keys().nth(most)?);
        let number = (id.0.saturating_sub(1) / self.block) as usize;
        if own < first_other { Some(own) } else { self.blocks.keys().nth(number.checked_rem(most)?).copied() }
    }

    /// The block's hosts, in the order in which all try them as relays. It starts in the middle, as the first tend to
    /// be voters.
    pub fn relays(&self, block: Block) -> impl Iterator<Item = HostId> + Clone {
        let (members, is_late) =
            (self.members(block).map(|record| record.id), |id: &_| self.place_of(*id) >= self.block / 2);
        members.clone().filter(is_late).chain(members.filter(move |id| !is_late(id)))
    }
}
