//! Version 1 of the Process Management Interface, by which the ranks of an MPICH program find each other. Without it each
//! task would take itself for rank 0 of 1, and do all the work.
//!
//! A rank writes a line of `key=value` words to the socket that `PMI_FD` names, and waits for a line in answer.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

/// Open MPI speaks only PMIx, and with no server each task would run as rank 0 of 1 and succeed. This variable asks it for a
/// component that does not exist, so `MPI_Init` fails and prints the name.
pub(super) const REFUSE_OPEN_MPI: (&str, &str) = ("OMPI_MCA_pml", "use-mpirun-not-srun");

const LONGEST_KEY: usize = 64;
const LONGEST_VALUE: usize = 1_024;
const LONGEST_LINE: usize = 4 * LONGEST_VALUE;
const MOST_KEYS_PER_RANK: usize = 1_024;

struct Rank {
    /// `None` once the rank has closed it, or has sent what makes no sense.
    socket: Option<UnixStream>,
    received: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Server {
    ranks: Vec<Rank>,
    values: HashMap<String, String>,
    /// How many ranks wait at the barrier.
    pub waiting: usize,
    /// Some task has turned out to be an MPI program.
    pub is_in_use: bool,
    /// The status that a rank has asked the step to end with.
    pub abort: Option<u8>,
}

impl Server {
    /// `hosts` has each rank's. The ranks of one host are next to each other.
    pub fn new(hosts: &[usize]) -> Self {
        // MPICH repeats a mapping that is too short, so one round will do for ranks that go round the hosts.
        let round =
            hosts.iter().skip(1).position(|host| *host == hosts[0]).map_or(hosts.len(), |position| position + 1);
        let hosts = if round > 1 { &hosts[..round] } else { hosts };
        let (counts, mut first) = (Vec::from_iter(hosts.chunk_by(|a, b| a == b).map(<[usize]>::len)), 0);
        let runs = counts.chunk_by(|a, b| a == b).map(|run| {
            first += run.len();
            format!(",({},{},{})", first - run.len(), run.len(), run[0])
        });
        let mapping = format!("(vector{})", String::from_iter(runs));
        Self { values: HashMap::from([("PMI_process_mapping".into(), mapping)]), ..Self::default() }
    }

    /// Adds a rank, and returns the end of its socket that its task is to have.
    pub fn add_rank(&mut self) -> io::Result<UnixStream> {
        let (own, other) = UnixStream::pair()?;
        own.set_nonblocking(true)?;
        self.ranks.push(Rank { socket: Some(own), received: Vec::new() });
        Ok(other)
    }

    /// The sockets that are open, with their ranks.
    pub fn sockets(&self) -> impl Iterator<Item = (usize, &UnixStream)> {
        self.ranks.iter().enumerate().filter_map(|(rank, Rank { socket, .. })| Some((rank, socket.as_ref()?)))
    }

    pub fn on_readable(&mut self, rank: usize) {
        let (Rank { socket, received }, mut buffer) = (&mut self.ranks[rank], [0; LONGEST_LINE]);
        match socket.as_mut().map(|socket| socket.read(&mut buffer)) {
            Some(Ok(read @ 1..)) if received.len() < LONGEST_LINE => received.extend(&buffer[..read]),
            Some(Err(error)) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => *socket = None,
        }
        while let Some(end) = self.ranks[rank].received.iter().position(|&byte| byte == b'\n') {
            let line = Vec::from_iter(self.ranks[rank].received.drain(..=end));
            self.on_line(rank, &String::from_utf8_lossy(&line));
        }
    }

    fn on_line(&mut self, rank: usize, line: &str) {
        let words: HashMap<_, _> = line.split_ascii_whitespace().filter_map(|word| word.split_once('=')).collect();
        let word = |name: &str| words.get(name).copied().unwrap_or_default();
        let size = self.ranks.len();
        let answer = match word("cmd") {
            "init" => {
                self.is_in_use = true;
                let code = if word("pmi_version") == "1" { 0 } else { -1 };
                format!("response_to_init pmi_version=1 pmi_subversion=1 rc={code}")
            }
            "get_maxes" => format!("maxes kvsname_max=256 keylen_max={LONGEST_KEY} vallen_max={LONGEST_VALUE}"),
            "get_appnum" => "appnum appnum=0".into(),
            "get_universe_size" => format!("universe_size size={size}"),
            "get_my_kvsname" => format!("my_kvsname kvsname=apollo_{}", std::process::id()),
            "put" if self.values.len() >= size * MOST_KEYS_PER_RANK => "put_result rc=-1 msg=too_many_keys".into(),
            "put" => {
                self.values.insert(word("key").into(), word("value").into());
                "put_result rc=0 msg=success".into()
            }
            "get" => match self.values.get(word("key")) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=no_such_key value=unknown".into(),
            },
            "barrier_in" => {
                self.waiting += 1;
                if self.waiting == size {
                    self.waiting = 0;
                    (0..size).for_each(|rank| self.send(rank, "barrier_out"));
                }
                return;
            }
            "finalize" => "finalize_ack".into(),
            "abort" => return self.abort = Some(word("exitcode").parse::<i32>().map_or(1, |code| code as u8).max(1)),
            // An unsupported command, such as a request to spawn, closes the socket, so the rank's call fails.
            _ => return self.ranks[rank].socket = None,
        };
        self.send(rank, &answer);
    }

    /// Writes an answer. It cannot block, since a rank reads each answer before it asks again.
    fn send(&mut self, rank: usize, answer: &str) {
        self.ranks[rank].socket.take_if(|socket| socket.write_all(format!("cmd={answer}\n").as_bytes()).is_err());
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    const PIECES: [&str; 11] =
        ["\ncmd=", "init", "put", "get", "barrier_in", "abort", " key=", " value=", " exitcode=", "-7", "é"];

    proptest! {
        #[test]
        fn no_rank_passes_a_barrier_that_is_one_short(pieces in vec(select(&PIECES), 0..20)) {
            let mut server = Server::default();
            let mut ranks = Vec::from_iter((0..12).map(|_| server.add_rank().unwrap()));
            ranks[0].write_all(format!("{}\n", pieces.concat().trim_start()).as_bytes()).unwrap();
            server.on_readable(0);
            prop_assert_ne!(server.abort, Some(0));
            drop(server);
            prop_assert_eq!(io::read_to_string(&ranks[1]).unwrap(), "");
        }
    }
}
