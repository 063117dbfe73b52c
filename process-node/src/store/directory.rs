//! Proves that two processes, perhaps on two machines, see the same directory at a path.
//!
//! On one machine the inode tells. Across machines no metadata does, since a copy or a cloned disk may match in everything.
//! So the asking process creates an empty file with a random name, the others look for it, and it is removed again.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use apollo_shared::model::ids::HostId;
use apollo_shared::transport::random_u64;
use apollo_shared::wire::client::directory::{Challenge, DirectoryMatch, Proof};
use apollo_shared::wire::client::rpc::Refusal;
use tempfile::TempPath;

use super::foreign;

static BOOT_ID: LazyLock<Option<String>> = LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").ok());

/// The directory's identity on this machine, or `None` if this process cannot enter it.
pub fn inode(dir: &Path) -> Option<Proof> {
    let meta = dir.join(".").metadata().ok().filter(|_| is_usable(dir))?;
    // Without a boot id, a random one keeps any two processes from concluding that they are on the same machine.
    let boot_id = BOOT_ID.clone().unwrap_or_else(|| random_u64().unwrap_or_default().to_string());
    Some(Proof::Inode { boot_id, device: meta.dev(), inode: meta.ino() })
}

pub fn is_usable(dir: &Path) -> bool {
    rustix::fs::access(dir, rustix::fs::Access::EXEC_OK).is_ok() && dir.is_dir()
}

fn marker_name(number: u64) -> String {
    format!(".apollo-{number:016x}")
}

pub fn look(Challenge { dir, proof }: &Challenge) -> DirectoryMatch {
    let dir = Path::new(&**dir);
    match (inode(dir), proof) {
        (None, _) => DirectoryMatch::Absent,
        // Opening the marker, unlike listing the directory, bypasses an NFS client's cache.
        (_, &Proof::Marker(number)) if File::open(dir.join(marker_name(number))).is_ok() => DirectoryMatch::Same,
        (Some(own), proof) if own == *proof => DirectoryMatch::Same,
        _ => DirectoryMatch::Other,
    }
}

/// Makes the file that other hosts look for. It is removed when the returned path is dropped.
fn make_marker(dir: &str) -> Option<(TempPath, Proof)> {
    let number = random_u64().ok()?;
    let marker = tempfile::Builder::new().prefix(&marker_name(number)).rand_bytes(0).tempfile_in(dir).ok()?;
    // The daemons may run as another user, so the file must be readable by all.
    let _ = marker.as_file().set_permissions(PermissionsExt::from_mode(0o444));
    Some((marker.into_temp_path(), Proof::Marker(number)))
}

/// Finds which of `hosts` see at `dir` the same directory as this process, which has found `proof` to be its [`inode`].
/// `ask` sends a challenge to some of them. If no file can be created in the directory, only hosts on this machine can prove it.
pub async fn survey<Asking: Future<Output = Result<Vec<DirectoryMatch>, Refusal>>>(
    (dir, proof): (Arc<str>, Option<Proof>),
    hosts: Vec<HostId>,
    mut ask: impl FnMut(Challenge, Vec<HostId>) -> Asking,
) -> Result<Vec<(HostId, DirectoryMatch)>, Refusal> {
    let proof = proof.ok_or_else(|| Refusal::Invalid(format!("cannot enter the directory {dir}")))?;
    let answers = ask(Challenge { dir: dir.clone(), proof }, hosts.clone()).await?;
    let mut sights = Vec::from_iter(hosts.into_iter().zip(answers));
    let doubtful: Vec<_> =
        sights.iter().filter(|(_, sight)| *sight == DirectoryMatch::Other).map(|&(host, _)| host).collect();
    let path = dir.clone();
    if !doubtful.is_empty()
        && let Some(Some((marker, proof))) = foreign::look_at(&dir, move || make_marker(&path)).await
    {
        let answers = ask(Challenge { dir, proof }, doubtful).await;
        let _ = foreign::spawn(move || drop(marker)).await;
        let doubtful = sights.iter_mut().filter(|(_, sight)| *sight == DirectoryMatch::Other);
        doubtful.zip(answers?).for_each(|((_, sight), answer)| *sight = answer);
    }
    Ok(sights)
}
