//! Answers a request for a log: from the host that wrote it, or else from a copy.

use std::fs::{File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use apollo_shared::model::resources::Bytes;
use apollo_shared::transport::Channel;
use apollo_shared::wire::client::rpc::{DataStream, ReadLog, ReadLogCopy, Refusal, Response};
use apollo_shared::wire::client::streams::{LogFile, LogRequest};

use super::copies::Folder;
use crate::daemon::Host;
use crate::net::stream::{relay_noting, send_rest};
use crate::node::LogSources;
use crate::runner::reaper::log_path;
use crate::runner::reaper::older;
use crate::store::blocking;

pub async fn send(host: &Host, log: LogRequest, channel: &mut Channel, stream: DataStream) -> Response {
    let here = host.identity.host.id;
    if log.host == here {
        return send_own(host, log, channel, stream).await;
    }
    let LogSources { is_present, holders, mut refusal } =
        host.node.ask(move |node, _| node.log_sources(log.host)).await?;
    // Once some data has gone out, only the reader knows where to go on from.
    let mut has_sent = false;
    if is_present {
        match relay_noting(host.peers.channel(log.host), ReadLog { log }, channel, stream, &mut has_sent).await {
            Err(error @ Refusal::Unreachable(_)) if !has_sent => refusal = error,
            response => return response,
        }
    }
    for holder in holders {
        let response = match holder == here {
            true => send_copy_noting(host, log, channel, stream, &mut has_sent).await,
            false => {
                relay_noting(host.peers.channel(holder), ReadLogCopy { log }, channel, stream, &mut has_sent).await
            }
        };
        match response {
            Ok(end) => return Ok(end),
            Err(_) if has_sent => break,
            Err(_) => {}
        }
    }
    Err(refusal)
}

pub async fn send_copy(host: &Host, log: LogRequest, channel: &mut Channel, stream: DataStream) -> Response {
    send_copy_noting(host, log, channel, stream, &mut false).await
}

async fn send_copy_noting(
    host: &Host,
    log: LogRequest,
    channel: &mut Channel,
    stream: DataStream,
    has_sent: &mut bool,
) -> Response {
    let LogRequest { host: writer, attempt, stream: of, .. } = log;
    for is_whole in [true, false] {
        let path = Folder::of(host).path_of(&LogFile { writer, attempt, stream: of, length: Bytes::ZERO, is_whole });
        if let Some(file) = open(path, log).await? {
            *has_sent = true;
            send_rest(file, channel, stream).await?;
            return if is_whole { stream.end() } else { Err(Refusal::Absent("it has only a part of that log".into())) };
        }
    }
    Err(Refusal::Absent("it has no copy of that log".into()))
}

/// Opens a log where the request begins. `None` if there is no such file, as for an attempt that has written nothing.
async fn open(path: PathBuf, log: LogRequest) -> Result<Option<File>, Refusal> {
    blocking(move || match File::open(path) {
        Ok(mut file) => {
            let length = file.metadata()?.len();
            let start = log.tail.map_or(log.skip.min(length), |tail| length.saturating_sub(tail));
            file.seek(SeekFrom::Start(start)).map(|_| Some(file))
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    })
    .await
}

async fn send_own(host: &Host, log: LogRequest, channel: &mut Channel, stream: DataStream) -> Response {
    let (path, mut file) = (log_path(&host.home.logs(), log.attempt, log.stream), None);
    if log.tail.is_none()
        && log.skip == 0
        && let Some(before) = open(older(&path), log).await?
    {
        send_rest(before, channel, stream).await?;
    }
    loop {
        // The watch begins before the file is read, so that no write falls between the two.
        let wrote = if log.follow { host.processes.watch(log.attempt).await } else { None };
        if file.is_none() {
            file = open(path.clone(), log).await?;
        }
        while let Some(reading) = file.take() {
            let inode = |meta: io::Result<Metadata>| meta.ok().map(|meta| meta.ino());
            let has_rotated =
                log.follow && inode(path.metadata()).is_some_and(|now| Some(now) != inode(reading.metadata()));
            file = Some(send_rest(reading, channel, stream).await?);
            if !has_rotated {
                break;
            }
            file = open(path.clone(), LogRequest { skip: 0, tail: None, ..log }).await?;
        }
        let Some(mut wrote) = wrote else { return stream.end() };
        let _ = channel.working(wrote.changed()).await?;
    }
}
