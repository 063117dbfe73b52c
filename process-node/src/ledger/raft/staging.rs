//! Spares the leader sending tasks' records to each of its followers.
//!
//! A gateway compresses the command, and *stages* it at every voter. The leader's append then names it by its checksum alone.
//! A follower that lacks it says so, and is sent it whole, so the log never depends on what is staged.

use std::collections::VecDeque;

use apollo_shared::stored::record::Command;
use apollo_shared::wire::client::rpc::Refusal;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde_bytes::ByteBuf;

use super::stored::{Checksum, Encoded, LogEntry, Payload};
use crate::ledger::packing::{inflate, malformed};
use crate::store::blocking;

/// About two seconds of what 50,000 busy hosts record.
const MOST_BYTES: usize = 16 << 20;

#[derive(Default)]
struct Commands {
    by_checksum: FxHashMap<Checksum, Encoded>,
    oldest_first: VecDeque<Checksum>,
    bytes: usize,
}

/// The commands that were last staged on this host.
#[derive(Default)]
pub(crate) struct Staged(Mutex<Commands>);

fn commands_of(entries: &mut [LogEntry]) -> impl Iterator<Item = &mut Encoded> {
    entries.iter_mut().flat_map(|entry| match &mut entry.payload {
        Payload::Commands(commands) => commands.as_mut_slice(),
        Payload::Blank | Payload::Members(_) => &mut [],
    })
}

impl Staged {
    pub async fn add(&self, packed: ByteBuf) -> Result<Command, Refusal> {
        let unpack = move || {
            let encoded = Encoded::of_bytes(inflate(&packed)?);
            encoded.decode().map(|command| (command, encoded)).map_err(malformed)
        };
        let (command, encoded) = blocking(move || Ok(unpack())).await??;
        let (checksum, size, mut staged) = (encoded.checksum(), encoded.size(), self.0.lock());
        if staged.by_checksum.insert(checksum, encoded).is_none() {
            staged.oldest_first.push_back(checksum);
            staged.bytes += size;
        }
        while staged.bytes > MOST_BYTES
            && let Some(oldest) = staged.oldest_first.pop_front()
        {
            staged.bytes -= staged.by_checksum.remove(&oldest).map_or(0, |command| command.size());
        }
        Ok(command)
    }

    /// For the leader: takes the staged commands out of the entries, and leaves their checksums. Gives the entries as
    /// they were, unless none of their commands is staged.
    pub fn leave_out(&self, entries: &mut [LogEntry]) -> Option<Vec<LogEntry>> {
        let staged = self.0.lock();
        let is_staged = |command: &Encoded| staged.by_checksum.contains_key(&command.checksum());
        let has_any = commands_of(entries).any(|command| is_staged(command));
        let whole = has_any.then(|| entries.to_vec())?;
        commands_of(entries).filter(|command| is_staged(command)).for_each(Encoded::leave_out);
        Some(whole)
    }

    /// For a follower: puts back what was left out. False if some of that is not staged here.
    pub fn fill_in(&self, entries: &mut [LogEntry]) -> bool {
        let staged = self.0.lock();
        commands_of(entries)
            .filter(|command| command.size() == 0)
            .all(|command| staged.by_checksum.get(&command.checksum()).map(|whole| command.clone_from(whole)).is_some())
    }
}

#[cfg(test)]
mod tests {
    use apollo_shared::codec::encoded_size;
    use apollo_shared::stored::record::{Batch, TaskRecord};

    use super::*;
    use crate::ledger::packing::pack_command;
    use crate::ledger::raft::stored::Position;

    #[tokio::test]
    async fn an_append_is_small_and_comes_out_whole_only_where_its_command_is_staged() {
        let batch =
            |tasks| Command::Record(vec![Batch { tasks: vec![TaskRecord::default(); tasks], ..Batch::default() }]);
        let commands = [batch(1), batch(100)];
        let payload = Payload::Commands(commands.iter().map(Encoded::new).collect());
        let mut entries = [LogEntry { position: Position { term: 1, leader: 1, index: 1 }, payload }];
        let ([leader, follower, other], packed) = (<[Staged; 3]>::default(), pack_command(&commands[1]).unwrap());
        assert!(pack_command(&commands[0]).is_none() && other.add(packed[1..].to_vec().into()).await.is_err());
        for voter in [&leader, &follower] {
            assert_eq!(voter.add(packed.clone()).await.unwrap(), commands[1]);
        }
        assert!(leader.leave_out(&mut entries).is_some());
        assert!(encoded_size(&entries) < 100 && !other.fill_in(&mut entries) && follower.fill_in(&mut entries));
        assert_eq!(Vec::from_iter(commands_of(&mut entries).map(|command| command.decode().unwrap())), commands);
    }
}
