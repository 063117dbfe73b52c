//! Keeps the sandboxes of a gang alike, as if they were one shared directory.
//!
//! Before processes start on a further host, it gets what is new in the leader's sandbox. When they have ended, the
//! leader gets what is new there. A file that one side has removed goes on the other too, unless it has changed there.
//!
//! An agent's `known` has the last version of each file that both sides had. Its caller runs one exchange at a time.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use apollo_process_node::runner::gang::{Description, Listing, SandboxStart, Version, list};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tempfile::NamedTempFile;

use super::protocol::{CHUNK, Reader, Writer};
use crate::output;

/// Files are written under a name that starts so, and then renamed.
const UNFINISHED: &str = ".apollo-mirror-";
const OFFERED_AT_ONCE: usize = 1_024;
/// The kernel's clock for files' times moves at least this often.
const TICK: Duration = Duration::from_millis(10);

/// A file that its sender has in another version than `before`, which is the last that it knows both sides to have had.
#[derive(Serialize, Deserialize)]
struct Offer {
    path: OsString,
    version: Version,
    before: Option<Version>,
}

/// What is sent of a wanted file: its bytes, and then one of the others.
#[derive(Serialize, Deserialize)]
enum Piece {
    Bytes(ByteBuf),
    /// The file may have changed since its offer. The bytes were of this version.
    End(Version),
    /// It has been removed or cut short meanwhile.
    Gone,
    Unreadable(String),
}

fn root(gang: &Description) -> &Path {
    gang.places.first().map_or(Path::new(""), Path::new)
}

fn start(gang: &Description) -> Result<&SandboxStart> {
    gang.sandbox.as_ref().context("the task has no sandbox")
}

fn version_at(gang: &Description, path: &OsString) -> Option<Version> {
    Version::at(&root(gang).join(path), &gang.places)
}

fn present(gang: &Description) -> Listing {
    let mut files = list(&gang.places);
    files.retain(|path, _| !path.to_string_lossy().contains(UNFINISHED));
    files
}

fn is_inside(path: &OsString) -> bool {
    Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
}

/// A directory stays if anything is left in it.
fn remove(path: &Path) {
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
}

/// Offers files, and sends those that the other side wants. Returns the versions that the other side has now heard of.
async fn send(gang: &Description, offers: &[Offer], reader: &mut Reader, writer: &mut Writer) -> Result<Listing> {
    let mut told = Listing::new();
    for some in offers.chunks(OFFERED_AT_ONCE) {
        writer.send(&some).await?;
        let wishes: Vec<bool> = reader.next().await?;
        for (offer, is_wanted) in some.iter().zip(wishes) {
            if !is_wanted || !matches!(offer.version, Version::File { .. }) {
                told.insert(offer.path.clone(), offer.version.clone());
                continue;
            }
            let last = match send_bytes(&root(gang).join(&offer.path), writer).await? {
                Ok(Some(version)) => {
                    told.insert(offer.path.clone(), version.clone());
                    Piece::End(version)
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => Piece::Unreadable(error.to_string()),
                _ => Piece::Gone,
            };
            writer.send(&last).await?;
        }
    }
    writer.send(&Vec::<Offer>::new()).await.map(|()| told)
}

/// Another step may be writing the file. Any write that these bytes lack gives it another version than the one returned.
async fn send_bytes(path: &Path, writer: &mut Writer) -> Result<io::Result<Option<Version>>> {
    let (meta, file) = match File::open(path).and_then(|file| Ok((file.metadata()?, file))) {
        Ok(opened) => opened,
        Err(error) => return Ok(Err(error)),
    };
    if meta.modified().is_ok_and(|at| at.elapsed().is_ok_and(|age| age < 2 * TICK)) {
        tokio::time::sleep(TICK).await;
    }
    let mut rest = file.take(meta.len());
    while rest.limit() > 0 {
        let mut chunk = Vec::new();
        match (&mut rest).take(4 * CHUNK as u64).read_to_end(&mut chunk) {
            Ok(1..) => writer.send(&Piece::Bytes(chunk.into())).await?,
            read => return Ok(read.map(|_| None)),
        }
    }
    Ok(Ok(Version::of_file(&meta)))
}

#[derive(Clone, Copy, PartialEq)]
enum Wish {
    Leave,
    Take,
    /// Both sides have changed the file.
    Compare,
}

enum Outcome {
    /// This side has the other's contents.
    Alike,
    Different,
    Gone,
}

/// Takes the other side of [`send`]. Returns what has come of each offer that was not left.
async fn receive(
    gang: &Description,
    (reader, writer): (&mut Reader, &mut Writer),
    wish: impl Fn(&Offer, Option<Version>) -> Wish,
) -> Result<Vec<(OsString, Outcome, Option<Version>)>> {
    let mut done = Vec::new();
    while let offers = reader.next::<Vec<Offer>>().await?
        && !offers.is_empty()
    {
        ensure!(offers.iter().all(|offer| is_inside(&offer.path)), "a path leads out of the sandbox");
        let wishes = Vec::from_iter(offers.iter().map(|offer| wish(offer, version_at(gang, &offer.path))));
        writer.send(&Vec::from_iter(wishes.iter().map(|&wish| wish != Wish::Leave))).await?;
        for (offer, wish) in offers.into_iter().zip(wishes).filter(|it| it.1 != Wish::Leave) {
            let outcome = take(gang, &offer, wish, reader).await;
            let outcome = outcome.with_context(|| format!("cannot copy `{}`", offer.path.display()))?;
            let own = version_at(gang, &offer.path);
            done.push((offer.path, outcome, own));
        }
    }
    Ok(done)
}

async fn take(gang: &Description, offer: &Offer, wish: Wish, reader: &mut Reader) -> Result<Outcome> {
    let (path, own) = (root(gang).join(&offer.path), version_at(gang, &offer.path));
    let (folder, mut beside) = (path.parent().unwrap_or(&path), tempfile::Builder::new());
    let is_directory = matches!(own, Some(Version::Directory { .. }));
    // A directory that this side has put files of its own into is not replaced.
    let make_way = || !is_directory || fs::remove_dir(&path).is_ok();
    let is_alike = match &offer.version {
        Version::File { .. } => {
            // Its folder is a file here, if the two sides have made different things of that.
            let has_folder = fs::create_dir_all(folder).is_ok() || !folder.ancestors().any(Path::is_file);
            let mut file = beside.prefix(UNFINISHED).tempfile_in(if has_folder { folder } else { root(gang) })?;
            let (modified, mode) = loop {
                match reader.next().await? {
                    Piece::Bytes(bytes) => file.write_all(&bytes)?,
                    Piece::End(Version::File { modified, mode, .. }) => break (modified, mode),
                    Piece::End(_) | Piece::Gone => return Ok(Outcome::Gone),
                    Piece::Unreadable(why) => bail!(why),
                }
            };
            file.as_file().set_permissions(Permissions::from_mode(mode))?;
            file.as_file().set_modified(UNIX_EPOCH + Duration::from_nanos(modified.max(0) as u64))?;
            match wish {
                Wish::Compare => has_same_contents(&file, &path),
                _ => has_folder && make_way() && file.persist(&path).map(|_| true)?,
            }
        }
        Version::Directory { .. } if wish == Wish::Compare => is_directory,
        &Version::Directory { mode } => {
            if !is_directory {
                remove(&path);
            }
            fs::create_dir_all(&path).and_then(|()| fs::set_permissions(&path, Permissions::from_mode(mode)))?;
            true
        }
        Version::Link { .. } if wish == Wish::Compare => own.as_ref() == Some(&offer.version),
        Version::Link { place, target } => {
            let target = place.and_then(|at| gang.places.get(at)).map_or(Path::new(""), Path::new).join(target);
            fs::create_dir_all(folder)?;
            let link = beside.prefix(UNFINISHED).make_in(folder, |link| symlink(&target, link))?;
            make_way() && link.persist(&path).map(|_| true)?
        }
    };
    Ok(if is_alike { Outcome::Alike } else { Outcome::Different })
}

fn has_same_contents(new: &NamedTempFile, path: &Path) -> bool {
    let digest = |path: &Path| Some(blake3::Hasher::new().update_reader(File::open(path).ok()?).ok()?.finalize());
    digest(path).is_some_and(|own| Some(own) == digest(new.path()))
}

/// For the leader: takes the other side of [`follow`].
pub(super) async fn lead(gang: &Description, reader: &mut Reader, writer: &mut Writer) -> Result<()> {
    let mut theirs = reader.next::<Vec<(OsString, Option<Version>)>>().await?;
    let (start, own, mut known) = (start(gang)?, present(gang), Listing::new());
    while !theirs.is_empty() {
        writer.send(&Vec::from_iter(theirs.iter().map(|(path, _)| !own.contains_key(path)))).await?;
        let as_here = |(path, version): (_, Option<_>)| Some((version.or(start.files.get(&path).cloned())?, path));
        known.extend(theirs.into_iter().filter_map(as_here).map(|(version, path)| (path, version)));
        theirs = reader.next().await?;
    }
    send(gang, &news(own, &known), reader, writer).await.map(drop)
}

fn news(own: Listing, known: &Listing) -> Vec<Offer> {
    let changed = own.into_iter().filter(|(path, version)| known.get(path) != Some(version));
    changed.map(|(path, version)| Offer { before: known.get(&path).cloned(), path, version }).collect()
}

/// For an agent: takes the leader's files, but for those that have changed here since they were `known`.
pub(super) async fn follow(
    gang: &Description,
    known: &mut Listing,
    reader: &mut Reader,
    writer: &mut Writer,
) -> Result<()> {
    // Each host has put the inputs in place by itself, so their times differ. `None` stands for the leader's own.
    let start = start(gang)?;
    let named =
        |(path, it): (&OsString, &Version)| (path.clone(), (start.files.get(path) != Some(it)).then(|| it.clone()));
    let deepest_first = Vec::from_iter(known.iter().rev().map(named));
    for some in deepest_first.chunks(OFFERED_AT_ONCE) {
        writer.send(&some).await?;
        let are_gone: Vec<bool> = reader.next().await?;
        for ((path, _), _) in some.iter().zip(are_gone).filter(|it| it.1) {
            if known.remove(path) == version_at(gang, path) {
                remove(&root(gang).join(path));
            }
        }
    }
    writer.send(&deepest_first[..0].to_vec()).await?;
    let wish = |offer: &Offer, own: Option<Version>| match own {
        Some(own) if known.get(&offer.path) != Some(&own) => Wish::Leave,
        _ => Wish::Take,
    };
    for (path, outcome, own) in receive(gang, (reader, writer), wish).await? {
        known.extend(own.filter(|_| matches!(outcome, Outcome::Alike)).map(|version| (path, version)));
    }
    Ok(())
}

/// For an agent: sends the leader what has changed here.
pub(super) async fn report(
    gang: &Description,
    known: &mut Listing,
    reader: &mut Reader,
    writer: &mut Writer,
) -> Result<()> {
    let own = present(gang);
    let gone = Vec::from_iter(known.clone().into_iter().rev().filter(|(path, _)| !own.contains_key(path)));
    for some in gone.chunks(OFFERED_AT_ONCE).chain([&[][..]]) {
        writer.send(&some).await?;
    }
    let told = send(gang, &news(own, known), reader, writer).await?;
    reader.next::<()>().await?;
    gone.iter().for_each(|(path, _)| _ = known.remove(path));
    known.extend(told);
    writer.send(&()).await
}

/// For the leader: takes the other side of [`report`]. It fails if two hosts have written different things to one output.
pub(super) async fn gather(gang: &Description, reader: &mut Reader, writer: &mut Writer) -> Result<()> {
    let start = start(gang)?;
    let is_unchanged =
        |path: &OsString, own: &Version, before: Option<&Version>| [before, start.files.get(path)].contains(&Some(own));
    while let gone = reader.next::<Vec<(OsString, Version)>>().await?
        && !gone.is_empty()
    {
        for (path, before) in gone.iter().filter(|(path, _)| is_inside(path)) {
            if version_at(gang, path).is_some_and(|own| is_unchanged(path, &own, Some(before))) {
                remove(&root(gang).join(path));
            }
        }
    }
    // Two files of one length and time may still differ, since hosts' clocks agree and are coarse.
    let wish = |offer: &Offer, own: Option<Version>| match own {
        Some(own) if !is_unchanged(&offer.path, &own, offer.before.as_ref()) => Wish::Compare,
        _ => Wish::Take,
    };
    for (path, ..) in
        receive(gang, (reader, writer), wish).await?.iter().filter(|it| matches!(it.1, Outcome::Different))
    {
        let (path, name) = (Path::new(path), output::safe(&path.to_string_lossy()).to_string());
        if path.components().any(|part| part.as_os_str() == "__pycache__") {
            continue;
        } else if start.outputs.iter().any(|output| path.starts_with(output)) {
            bail!(
                "another host has written something else to `{name}`; give each a file of its own, as by $APOLLO_RANK"
            );
        }
        output::note(format_args!(
            "warning: several hosts have written different things to `{name}`, and only one's is kept"
        ));
    }
    writer.send(&()).await?;
    reader.next().await
}
