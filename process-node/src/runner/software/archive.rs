//! Packs and unpacks the tar files of environments and of images' layers. Whatever a tar file says, nothing is written
//! outside the root, and no file is a device or setuid.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use tar::{EntryType, Header, HeaderMode};
use walkdir::WalkDir;

use super::Manifest;
use crate::store::tree::remove_tree;

pub(super) const MANIFEST: &str = "manifest.json";
pub(super) const ROOT: &str = "root";
const MOST_LINKS: usize = 40;
/// A layer deletes `NAME` with a file `.wh.NAME`, and all that earlier layers have in a directory with this one.
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

/// Where `path` leads for a process whose `/` is `root`, as a relative path. It need not exist.
pub(super) fn resolve(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let (mut found, mut rest) = (PathBuf::new(), path.to_owned());
    for _ in 0..=MOST_LINKS {
        let mut parts = rest.components();
        let target = loop {
            match parts.next() {
                None => return Ok(found),
                Some(Component::Normal(name)) => match fs::read_link(root.join(&found).join(name)) {
                    Ok(target) => break target,
                    Err(_) => found.push(name),
                },
                Some(Component::ParentDir) => _ = found.pop(),
                Some(Component::RootDir) => found.clear(),
                Some(_) => {}
            }
        };
        rest = target.join(parts.as_path());
    }
    Err(io::Error::other(format!("`{}` leads through too many links", path.display())))
}

/// As [`resolve`], but a link at the end is not followed, and the path includes `root`. `None` if it ends in no name.
fn place_of(root: &Path, path: &Path) -> io::Result<Option<PathBuf>> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(None) };
    Ok(Some(root.join(resolve(root, parent)?).join(name)))
}

fn remove(path: &Path) {
    if fs::remove_file(path).is_err() {
        remove_tree(path);
    }
}

/// With `is_layer`, whiteouts delete what earlier layers have written.
pub(super) fn unpack(from: impl Read, root: &Path, is_layer: bool) -> io::Result<()> {
    let (mut archive, mut written) = (tar::Archive::new(BufReader::with_capacity(1 << 18, from)), HashSet::new());
    fs::create_dir_all(root)?;
    for entry in archive.entries()? {
        let mut entry = entry?;
        let Some(path) = place_of(root, &entry.path()?)? else { continue };
        let (folder, name) = (path.parent().unwrap_or(root), path.file_name().unwrap_or_default().as_bytes());
        fs::create_dir_all(folder)?;
        if is_layer && name == OPAQUE {
            let earlier = WalkDir::new(folder).min_depth(1).contents_first(true).into_iter().flatten();
            earlier.filter(|it| !written.contains(it.path())).for_each(|it| remove(it.path()));
        } else if let Some(hidden) = name.strip_prefix(WHITEOUT).filter(|_| is_layer) {
            let hidden = Path::new(OsStr::from_bytes(hidden)).file_name().map(|name| folder.join(name));
            hidden.filter(|path| !written.contains(path)).inspect(|path| remove(path));
        } else {
            write_entry(&mut entry, root, &path)?;
            for above in path.ancestors().take_while(|_| is_layer) {
                if !written.insert(above.to_owned()) {
                    break;
                }
            }
        }
    }
    Ok(())
}

fn write_entry(entry: &mut tar::Entry<impl Read>, root: &Path, path: &Path) -> io::Result<()> {
    let (kind, mode) = (entry.header().entry_type(), entry.header().mode().unwrap_or(0o644) & 0o777);
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    if path.symlink_metadata().is_ok_and(|old| !(old.is_dir() && kind.is_dir())) {
        remove(path);
    }
    match kind {
        EntryType::Directory => {
            fs::create_dir_all(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode | 0o700)))
        }
        EntryType::Symlink => symlink(target, path),
        EntryType::Link => fs::hard_link(place_of(root, &target)?.unwrap_or_default(), path),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let mut file = File::create_new(path)?;
            io::copy(entry, &mut file)?;
            file.set_permissions(Permissions::from_mode(mode | 0o600))?;
            // Python trusts a compiled module only while its source has the same time.
            let modified = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime().unwrap_or(0)));
            modified.map_or(Ok(()), |time| file.set_modified(time))
        }
        _ => Ok(()),
    }
}

/// Writes [`MANIFEST`], and the files under [`ROOT`].
pub(super) fn pack(manifest: &Manifest, root: &Path, to: impl Write) -> io::Result<()> {
    let (mut archive, json, mut header) = (tar::Builder::new(to), serde_json::to_vec(manifest)?, Header::new_gnu());
    header.set_size(json.len() as u64);
    header.set_mode(0o644);
    archive.append_data(&mut header, MANIFEST, &json[..])?;
    let mut first_names = HashMap::new();
    for entry in WalkDir::new(root).sort_by_file_name() {
        let (entry, mut header) = (entry?, Header::new_gnu());
        let name = Path::new(ROOT).join(entry.path().strip_prefix(root).map_err(io::Error::other)?);
        let meta = entry.path().symlink_metadata()?;
        header.set_metadata_in_mode(&meta, HeaderMode::Complete);
        let first =
            (meta.is_file() && meta.nlink() > 1).then(|| &*first_names.entry(meta.ino()).or_insert(name.clone()));
        if let Some(first) = first.filter(|&first| *first != name) {
            header.set_entry_type(EntryType::Link);
            header.set_size(0);
            archive.append_link(&mut header, name, first)?;
        } else if meta.is_symlink() {
            archive.append_link(&mut header, name, fs::read_link(entry.path())?)?;
        } else if meta.is_file() {
            archive.append_data(&mut header, name, File::open(entry.path())?)?;
        } else if meta.is_dir() {
            archive.append_data(&mut header, name, io::empty())?;
        }
    }
    archive.into_inner()?.flush()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The names go into the headers as they are, where the library would refuse some.
    fn layer(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for &(kind, name, text) in entries {
            let (mut header, contents) = (Header::new_gnu(), if kind.is_file() { text } else { "" });
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..text.len()].copy_from_slice(text.as_bytes());
            header.set_entry_type(kind);
            header.set_mode(0o4755);
            header.set_size(contents.len() as u64);
            header.set_cksum();
            archive.append(&header, contents.as_bytes()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    fn names(root: &Path) -> Vec<String> {
        let all = WalkDir::new(root).min_depth(1).sort_by_file_name().into_iter().flatten();
        all.map(|entry| entry.path().strip_prefix(root).unwrap().display().to_string()).collect()
    }

    #[test]
    fn layers_add_up_and_survive_packing() {
        use EntryType::{Char, Link, Regular, Symlink};
        let dir = tempfile::tempdir().unwrap();
        let (root, copy) = (dir.path().join("first"), dir.path().join("copy"));
        let lower =
            [(Regular, "usr/lib/a", "a"), (Symlink, "lib", "/usr/lib"), (Regular, "d/old", ""), (Regular, "gone", "")];
        let upper = [
            (Link, "lib/b", "lib/a"),
            (Regular, "d/new", ""),
            (Regular, "d/.wh..wh..opq", ""),
            (Regular, ".wh.gone", ""),
            (Char, "null", ""),
        ];
        [&lower[..], &upper].iter().for_each(|entries| unpack(&layer(entries)[..], &root, true).unwrap());
        assert_eq!(names(&root), ["d", "d/new", "lib", "usr", "usr/lib", "usr/lib/a", "usr/lib/b"]);
        let mut packed = Vec::new();
        pack(&Manifest::default(), &root, &mut packed).unwrap();
        unpack(&packed[..], &copy, false).unwrap();
        assert_eq!(names(&copy.join(ROOT)), names(&root));
        let meta = copy.join("root/usr/lib/b").metadata().unwrap();
        assert_eq!((meta.nlink(), meta.mode() & 0o7777, meta.len()), (2, 0o755, 1));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_layer_changes_nothing_outside_its_root(entries in prop::collection::vec((0..4_usize, "((a|b|[.][.]|@|out|[.]wh[.](out|[.][.]|[.]wh[.][.]opq)?)/){0,2}(a|b|out|kept|[.][.]|[.]wh[.](out|kept|[.][.]|[.]wh[.][.]opq))", "(a|[.][.]|[.][.]/out|@|@/kept|[.][.]/out/kept)"), 1..10)) {
            let dir = tempfile::tempdir_in("/tmp").unwrap();
            let (root, out) = (dir.path().join("root"), dir.path().join("out"));
            fs::create_dir(&out).and_then(|()| fs::write(out.join("kept"), "kept")).unwrap();
            for (kind, name, target) in entries {
                let kind = [EntryType::Regular, EntryType::Directory, EntryType::Symlink, EntryType::Link][kind];
                let [name, target] = [name, target].map(|text| text.replace('@', out.to_str().unwrap()));
                let _ = unpack(&layer(&[(kind, &name, &target)])[..], &root, true);
            }
            let mut outside = names(dir.path());
            outside.retain(|name| !name.starts_with("root"));
            prop_assert_eq!(outside, ["out", "out/kept"]);
            prop_assert_eq!(fs::read_to_string(out.join("kept")).unwrap(), "kept");
            prop_assert_eq!(out.join("kept").metadata().unwrap().nlink(), 1);
        }
    }
}
