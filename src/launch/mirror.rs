//! Keeps the sandboxes of a gang alike, as if they were one shared directory.
//!
//! Before processes start on a further host, it gets what is new in the leader's sandbox. When they have ended, the
//! leader gets what is new there. A file that one side has removed goes on the other too, unless it has changed there.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use apollo_process_node::runner::gang::{Description, Listing, Version, list};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tempfile::NamedTempFile;

use super::protocol::{CHUNK, Reader, Writer};
use crate::output;

/// Files are written under a name that starts so, and then renamed.
const UNFINISHED: &str = ".apollo-mirror-";
const OFFERED_AT_ONCE: usize = 1_024;

/// A file that its sender has in another version than `before`, which is the last that it knows both sides to have had.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Offer {
    path: OsString,
    version: Version,
    before: Option<Version>,
}

fn root(gang: &Description) -> &Path {
    gang.places.first().map_or(Path::new(""), Path::new)
}

fn version_at(path: &Path) -> Option<Version> {
    Version::of(path, &path.symlink_metadata().ok()?)
}

/// What differs in this host's sandbox from `known`.
pub(super) fn news(gang: &Description, known: &Listing) -> Vec<Offer> {
    let is_unfinished = |path: &OsString| path.to_string_lossy().contains(UNFINISHED);
    let changed =
        list(root(gang)).into_iter().filter(|(path, version)| known.get(path) != Some(version) && !is_unfinished(path));
    changed.map(|(path, version)| Offer { before: known.get(&path).cloned(), path, version }).collect()
}

fn is_inside(path: &OsString) -> bool {
    Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
}

/// A directory stays if anything is left in it.
fn remove(path: &Path) {
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
}

/// Each directory comes after what is in it.
fn deepest_first(known: &Mutex<Listing>) -> Vec<(OsString, Version)> {
    known.lock().clone().into_iter().rev().collect()
}

/// For the leader: takes the other side of [`follow`].
pub(super) async fn lead(gang: &Description, offers: &[Offer], reader: &mut Reader, writer: &mut Writer) -> Result<()> {
    while let paths = reader.next::<Vec<OsString>>().await?
        && !paths.is_empty()
    {
        writer.send(&Vec::from_iter(paths.iter().map(|path| version_at(&root(gang).join(path)).is_none()))).await?;
    }
    send(gang, offers, reader, writer).await
}

/// Offers files, and sends those that the other side wants.
async fn send(gang: &Description, offers: &[Offer], reader: &mut Reader, writer: &mut Writer) -> Result<()> {
    for some in offers.chunks(OFFERED_AT_ONCE) {
        writer.send(&some).await?;
        let wishes: Vec<bool> = reader.next().await?;
        for (offer, _) in some
            .iter()
            .zip(wishes)
            .filter(|(offer, is_wanted)| *is_wanted && matches!(offer.version, Version::File { .. }))
        {
            let mut file = File::open(root(gang).join(&offer.path));
            loop {
                let mut chunk = Vec::new();
                let read = file
                    .as_mut()
                    .map_err(|error| error.kind())
                    .and_then(|file| file.take(4 * CHUNK as u64).read_to_end(&mut chunk).map_err(|error| error.kind()));
                // `None` is for a file that is gone by now.
                let piece = match read {
                    Err(std::io::ErrorKind::NotFound) => Ok(None),
                    read => read.map(|_| Some(ByteBuf::from(chunk))).map_err(|kind| kind.to_string()),
                };
                writer.send(&piece).await?;
                if !piece.is_ok_and(|piece| piece.is_some_and(|bytes| !bytes.is_empty())) {
                    break;
                }
            }
        }
    }
    writer.send(&Vec::<Offer>::new()).await
}

/// What to do with an offer, where this side has another version.
#[derive(Clone, Copy, PartialEq)]
enum Wish {
    Leave,
    Take,
    /// Both sides have changed the file.
    Compare,
}

/// Takes the other side of [`send`]. `on_done` hears of each offer that was not left, and whether this side now has its contents.
async fn receive(
    gang: &Description,
    (reader, writer): (&mut Reader, &mut Writer),
    wish: impl Fn(&Offer, Option<Version>) -> Wish,
    mut on_done: impl FnMut(&Offer, bool) -> Result<()>,
) -> Result<()> {
    loop {
        let offers: Vec<Offer> = reader.next().await?;
        if offers.is_empty() {
            return Ok(());
        }
        ensure!(offers.iter().all(|offer| is_inside(&offer.path)), "a path leads out of the sandbox");
        let wishes = Vec::from_iter(offers.iter().map(|offer| match version_at(&root(gang).join(&offer.path)) {
            Some(own) if own == offer.version => Wish::Leave,
            own => wish(offer, own),
        }));
        writer.send(&Vec::from_iter(wishes.iter().map(|&wish| wish != Wish::Leave))).await?;
        for (offer, wish) in offers.iter().zip(wishes).filter(|it| it.1 != Wish::Leave) {
            let taken = take(&root(gang).join(&offer.path), &offer.version, wish, reader).await;
            on_done(offer, taken.with_context(|| format!("cannot copy `{}`", offer.path.display()))?)?;
        }
    }
}

/// False if this side keeps other contents.
async fn take(path: &Path, version: &Version, wish: Wish, reader: &mut Reader) -> Result<bool> {
    let folder = path.parent().unwrap_or(path);
    let mut beside = tempfile::Builder::new();
    fs::create_dir_all(folder)?;
    match (version, wish) {
        (&Version::File { modified, mode, .. }, _) => {
            let mut file = beside.prefix(UNFINISHED).tempfile_in(folder)?;
            loop {
                match reader.next::<Result<Option<ByteBuf>, String>>().await?.map_err(anyhow::Error::msg)? {
                    Some(bytes) if bytes.is_empty() => break,
                    Some(bytes) => file.write_all(&bytes)?,
                    None => return Ok(true),
                }
            }
            if wish == Wish::Compare {
                return Ok(has_same_contents(&file, path));
            }
            file.as_file().set_permissions(Permissions::from_mode(mode))?;
            file.as_file().set_modified(UNIX_EPOCH + Duration::from_nanos(modified.max(0) as u64))?;
            file.persist(path)?;
        }
        (_, Wish::Compare) => return Ok(false),
        (Version::Directory, _) => fs::create_dir_all(path)?,
        (Version::Link(target), _) => {
            beside.prefix(UNFINISHED).make_in(folder, |link| symlink(target, link))?.persist(path)?
        }
    }
    Ok(true)
}

fn has_same_contents(new: &NamedTempFile, path: &Path) -> bool {
    let digest = |path: &Path| Some(blake3::Hasher::new().update_reader(File::open(path).ok()?).ok()?.finalize());
    digest(path).is_some_and(|own| Some(own) == digest(new.path()))
}

/// For an agent: takes the leader's files, but for those that have changed here since they were `known`.
pub(super) async fn follow(
    gang: &Description,
    known: &Mutex<Listing>,
    reader: &mut Reader,
    writer: &mut Writer,
) -> Result<()> {
    for some in deepest_first(known).chunks(OFFERED_AT_ONCE) {
        writer.send(&Vec::from_iter(some.iter().map(|(path, _)| path))).await?;
        let are_gone: Vec<bool> = reader.next().await?;
        for ((path, version), _) in some.iter().zip(are_gone).filter(|it| it.1) {
            if version_at(&root(gang).join(path)).is_some_and(|own| own == *version) {
                remove(&root(gang).join(path));
            }
            known.lock().remove(path);
        }
    }
    writer.send(&Vec::<OsString>::new()).await?;
    let wish = |offer: &Offer, own: Option<Version>| match own {
        None if known.lock().get(&offer.path) == Some(&offer.version) => Wish::Leave,
        Some(own) if known.lock().get(&offer.path) != Some(&own) => Wish::Leave,
        _ => Wish::Take,
    };
    let on_done = |offer: &Offer, _| {
        known.lock().extend(version_at(&root(gang).join(&offer.path)).map(|version| (offer.path.clone(), version)));
        Ok(())
    };
    receive(gang, (reader, writer), wish, on_done).await
}

/// For an agent: sends the leader what has changed here.
pub(super) async fn report(
    gang: &Description,
    known: &Mutex<Listing>,
    reader: &mut Reader,
    writer: &mut Writer,
) -> Result<()> {
    let mut gone = deepest_first(known);
    gone.retain(|(path, _)| version_at(&root(gang).join(path)).is_none());
    for some in gone.chunks(OFFERED_AT_ONCE).chain([&[][..]]) {
        writer.send(&some).await?;
    }
    let offers = news(gang, &known.lock());
    send(gang, &offers, reader, writer).await?;
    reader.next::<()>().await?;
    gone.iter().for_each(|(path, _)| _ = known.lock().remove(path));
    known.lock().extend(offers.into_iter().map(|offer| (offer.path, offer.version)));
    writer.send(&()).await
}

/// For the leader: takes the other side of [`report`]. It fails if two hosts have written different things to one output.
pub(super) async fn gather(gang: &Description, reader: &mut Reader, writer: &mut Writer) -> Result<()> {
    let start = gang.sandbox.as_ref().context("the task has no sandbox")?;
    while let gone = reader.next::<Vec<(OsString, Version)>>().await?
        && !gone.is_empty()
    {
        for (path, before) in gone.iter().filter(|(path, _)| is_inside(path)) {
            if version_at(&root(gang).join(path))
                .is_some_and(|own| own == *before || Some(&own) == start.files.get(path))
            {
                remove(&root(gang).join(path));
            }
        }
    }
    let wish = |offer: &Offer, own: Option<Version>| match own {
        Some(_) if own != offer.before && own.as_ref() != start.files.get(&offer.path) => Wish::Compare,
        _ => Wish::Take,
    };
    let on_done = |offer: &Offer, is_same: bool| {
        let path = Path::new(&offer.path);
        if is_same || path.components().any(|part| part.as_os_str() == "__pycache__") {
            return Ok(());
        }
        let name = output::safe(&path.to_string_lossy());
        if start.outputs.iter().any(|output| path.starts_with(output)) {
            bail!(
                "another host has written something else to `{name}`; give each a file of its own, as by $APOLLO_RANK"
            );
        }
        output::note(format_args!(
            "warning: several hosts have written different things to `{name}`, and only one's is kept"
        ));
        Ok(())
    };
    receive(gang, (reader, writer), wish, on_done).await?;
    writer.send(&()).await?;
    reader.next().await
}
