//! The copies of logs on the disk, and how they are sent and received.
//!
//! A copy is beside the holder's own logs, with its writer's id added to the name. It ends in `.part` until it is whole.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use apollo_shared::model::ids::{AttemptId, Epoch, HostId, JobId};
use apollo_shared::model::resources::Bytes;
use apollo_shared::transport::{Channel, LARGE_CHUNK};
use apollo_shared::wire::client::rpc::{KeepLogs, OfferLogs, Refusal};
use apollo_shared::wire::client::streams::{LogFile, LogPiece, LogStream, LogWanted};

use crate::daemon::Host;
use crate::runner::reaper::log_path;
use crate::runner::reaper::older;
use crate::store::blocking;

pub const OFFERED_AT_ONCE: usize = 1_024;
/// A host takes no copies that would make one job's logs there more than one part in this many of its disk budget.
const JOBS_SHARE: u64 = 4;
pub const STREAMS: [LogStream; 2] = [LogStream::Stdout, LogStream::Stderr];

/// One host's folder of logs.
#[derive(Clone)]
pub struct Folder {
    path: PathBuf,
    here: HostId,
}

impl Folder {
    pub fn of(host: &Host) -> Self {
        Self { path: host.home.logs(), here: host.identity.host.id }
    }

    pub fn path_of(&self, &LogFile { writer, attempt, stream, is_whole, .. }: &LogFile) -> PathBuf {
        match log_path(&self.path, attempt, stream) {
            own if writer == self.here => own,
            other if is_whole => other.with_added_extension(writer.to_string()),
            other => other.with_added_extension(format!("{writer}.part")),
        }
    }

    /// The file with its present length, if there is one. A log that has rotated is copied no more.
    pub fn measure(&self, file: LogFile) -> Option<LogFile> {
        let path = self.path_of(&file);
        path.metadata()
            .ok()
            .filter(|_| !older(&path).exists())
            .map(|meta| LogFile { length: Bytes(meta.len()), ..file })
    }

    fn parse(&self, job: &str, name: &str) -> Option<LogFile> {
        let mut parts = name.split('.');
        let (epoch, serial) = parts.next()?.split_once('-')?;
        let attempt = AttemptId {
            job: JobId(job.parse().ok()?),
            epoch: Epoch(epoch.parse().ok()?),
            serial: serial.parse().ok()?,
        };
        let stream = if parts.next()? == "out" { LogStream::Stdout } else { LogStream::Stderr };
        let writer = parts.next().map_or(Some(self.here), |writer| writer.parse().ok().map(HostId))?;
        Some(LogFile { writer, attempt, stream, length: Bytes::ZERO, is_whole: parts.next().is_none() })
    }

    /// Every log and copy, without its length. The newest job's come last.
    fn list(&self) -> Vec<LogFile> {
        let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
        let mut files = Vec::new();
        for folder in entries(&self.path) {
            let job = folder.file_name();
            let parse = |file: fs::DirEntry| self.parse(job.to_str()?, file.file_name().to_str()?);
            files.extend(entries(&folder.path()).filter_map(parse));
        }
        files.sort_unstable_by_key(|file| file.attempt);
        files
    }

    /// Takes one request's worth from the end of `unsent`, which has each file with how much of it has been sent.
    fn read_pieces(&self, unsent: &mut Vec<(LogFile, u64)>) -> io::Result<Vec<LogPiece>> {
        let (mut pieces, mut room) = (Vec::new(), LARGE_CHUNK as u64);
        while room > 0
            && let Some((file, offset)) = unsent.pop()
        {
            let size = file.length.0.saturating_sub(offset).min(room);
            let mut bytes = vec![0; size as usize];
            match File::open(self.path_of(&file)).and_then(|log| log.read_exact_at(&mut bytes, offset)) {
                // The log has been dropped or cut meanwhile.
                Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof) => {
                    continue;
                }
                read => read?,
            }
            pieces.push(LogPiece { file, offset, bytes: bytes.into() });
            room -= size;
            unsent.extend((offset + size < file.length.0).then_some((file, offset + size)));
        }
        Ok(pieces)
    }

    /// Where the copying of an offered log has to go on from. `None` if nothing is lacking.
    fn lacks(&self, file: LogFile) -> Option<u64> {
        let held = |is_whole| self.measure(LogFile { is_whole, ..file }).map(|held| held.length);
        match (held(true), held(false)) {
            _ if file.writer == self.here => None,
            (Some(whole), _) if whole >= file.length || !file.is_whole => None,
            (_, Some(part)) if part >= file.length && !file.is_whole => None,
            // A log is shorter than its copy if it was cut for want of room.
            (_, part) => Some(part.filter(|&part| part <= file.length).unwrap_or_default().0),
        }
    }

    fn write_piece(&self, LogPiece { file, offset, bytes }: &LogPiece) -> io::Result<()> {
        let part = self.path_of(&LogFile { is_whole: false, ..*file });
        // Two hosts may be sending the same log, so what is there is not cut off. And the other may have finished it.
        if *offset > 0 && !part.metadata().is_ok_and(|meta| meta.len() >= *offset) {
            return Ok(());
        }
        let open = || File::options().write(true).create(*offset == 0).truncate(false).open(&part);
        let copy = open().or_else(|_| fs::create_dir_all(part.parent().unwrap_or(&self.path)).and_then(|()| open()))?;
        copy.write_all_at(bytes, *offset)?;
        if file.is_whole && offset.saturating_add(bytes.len() as u64) >= file.length.0 {
            copy.set_len(file.length.0)?;
            fs::rename(&part, self.path_of(file))?;
        }
        Ok(())
    }
}

/// The logs that this host must have copied: its own, and those of hosts that are away. The newest job's come last. Also
/// gives the other hosts of whose logs it has copies.
pub async fn to_pass_on(host: &Host) -> Result<(Vec<LogFile>, Vec<HostId>), Refusal> {
    let folder = Folder::of(host);
    let mut files = blocking(move || Ok(folder.list())).await?;
    let mut writers = Vec::from_iter(files.iter().map(|file| file.writer));
    writers.sort_unstable();
    writers.dedup();
    let sort =
        move |node: &mut crate::node::Node, _| writers.into_iter().partition(|&writer| node.stands_in_for(writer));
    let (away, present): (Vec<_>, _) = host.node.ask(sort).await?;
    files.retain(|file| away.binary_search(&file.writer).is_ok());
    Ok((files, present))
}

/// Sends what the log holder lacks of these logs. Their lengths are looked up here. False if it has no room for some.
pub async fn send(host: &Host, channel: &mut Channel, files: &[LogFile]) -> Result<bool, Refusal> {
    let mut has_room = true;
    for files in files.chunks(OFFERED_AT_ONCE).rev() {
        let (folder, mut files) = (Folder::of(host), files.to_vec());
        // A log is whole only if its attempt had ended before its length was read.
        for file in files.iter_mut().filter(|file| file.writer == folder.here) {
            file.is_whole = !host.processes.is_writing(file.attempt);
        }
        let files: Vec<_> =
            blocking(move || Ok(files.into_iter().filter_map(|it| folder.measure(it)).collect())).await?;
        if files.is_empty() {
            continue;
        }
        let wanted = channel.call(OfferLogs { files: files.clone() }).await?;
        has_room &= !wanted.contains(&LogWanted::NoRoom);
        let rest = |(file, wanted)| if let LogWanted::From(from) = wanted { Some((file, from)) } else { None };
        let mut unsent: Vec<_> = files.into_iter().zip(wanted).filter_map(rest).collect();
        unsent.sort_by_key(|(file, from)| Reverse(file.length.0.saturating_sub(*from)));
        while !unsent.is_empty() {
            let folder = Folder::of(host);
            let pieces;
            (pieces, unsent) = blocking(move || folder.read_pieces(&mut unsent).map(|read| (read, unsent))).await?;
            if !pieces.is_empty() {
                channel.call(KeepLogs { pieces }).await?;
            }
        }
    }
    Ok(has_room)
}

/// For a hand-over: copies all, and waits until it is on the holder's disk.
pub async fn send_all(host: &Host, log_holder: HostId) -> Result<(), Refusal> {
    let ((files, _), mut channel) = (to_pass_on(host).await?, host.peers.channel(log_holder).await?);
    let has_room = send(host, &mut channel, &files).await?;
    channel.call(KeepLogs { pieces: Vec::new() }).await?;
    has_room.then_some(()).ok_or_else(|| Refusal::Failed("it has no room for them in its disk budget".into()))
}

/// Says what this host wants of the offered logs. Copies never take its disk's reserve, or it could run no more tasks.
pub async fn on_offer(host: &Host, files: Vec<LogFile>) -> Result<Vec<LogWanted>, Refusal> {
    let (folder, offered, store) = (Folder::of(host), files.clone(), host.store.clone());
    let look = move || Ok((Vec::from_iter(offered.into_iter().map(|file| folder.lacks(file))), store.space().reserve));
    let ((lacking, reserve), mut totals, mut size) = (blocking(look).await?, BTreeMap::new(), Bytes::ZERO);
    let want = |(file, from): (&LogFile, Option<u64>)| {
        let Some(from) = from else { return LogWanted::Nothing };
        let (job, more) = (file.attempt.job, file.length - Bytes(from));
        let total =
            totals.entry(job).or_insert_with(|| host.processes.logged.lock().get(&job).copied().unwrap_or_default());
        if (*total + more).0 > host.store.budget().0 / JOBS_SHARE {
            return LogWanted::NoRoom;
        }
        (*total, size) = (*total + more, size + more);
        LogWanted::From(from)
    };
    let wanted = files.iter().zip(lacking).map(want).collect();
    let room = host.transfers.make_room(if size > Bytes::ZERO { size.max(reserve) } else { size }).await;
    room.map(|()| wanted).map_err(|failure| Refusal::Failed(format!("it {}", failure.reason)))
}

/// Stores pieces of other hosts' logs. An empty list is answered once all that came before is on the disk.
pub async fn on_pieces(host: &Host, pieces: Vec<LogPiece>) -> Result<(), Refusal> {
    let (folder, processes) = (Folder::of(host), host.processes.clone());
    let writers = Vec::from_iter(pieces.iter().map(|piece| piece.file.writer));
    let written = blocking(move || {
        if pieces.is_empty() && folder.path.exists() {
            rustix::fs::syncfs(File::open(&folder.path)?)?;
        }
        for piece in pieces.iter().filter(|piece| piece.file.writer != folder.here) {
            *processes.logged.lock().entry(piece.file.attempt.job).or_default() += Bytes(piece.bytes.len() as u64);
            folder.write_piece(piece)?;
        }
        Ok(())
    });
    written.await.inspect(|()| host.log_copier.on_copies_of(writers.into_iter()))
}
