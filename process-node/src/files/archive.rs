//! A directory as one blob: a tar archive that depends only on names, contents and the executable bit.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use tar::{Archive, Builder, HeaderMode};

const MAX_DEPTH: usize = 128;

/// A link that stays inside the directory is kept as a link. One that leads out is replaced by what it names, which
/// another host would not have.
pub fn pack(dir: &Path, out: impl Write) -> io::Result<()> {
    let mut builder = Builder::new(out);
    builder.mode(HeaderMode::Deterministic);
    builder.sparse(false);
    add_contents(&mut builder, dir, Path::new(""), &mut Vec::new(), 0)?;
    builder.into_inner()?.flush()
}

/// `depth` is how far `dir` lies below the root, or below the last link that was followed.
fn add_contents(
    builder: &mut Builder<impl Write>,
    dir: &Path,
    name: &Path,
    above: &mut Vec<PathBuf>,
    depth: usize,
) -> io::Result<()> {
    let real = dir.canonicalize()?;
    if above.contains(&real) || above.len() > MAX_DEPTH {
        return Err(io::Error::other(format!("{} is a loop of links, or too deep", dir.display())));
    }
    above.push(real);
    let mut entries = fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    entries.sort_unstable();
    for entry in entries {
        let (path, name) = (dir.join(&entry), name.join(&entry));
        let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
        let link = fs::read_link(&path).ok();
        let stays_a_link = link.as_ref().is_some_and(|target| stays_inside(target, depth) || !path.exists());
        if !stays_a_link && !path.is_file() && !path.is_dir() {
            return Err(named(io::Error::other("neither a file nor a directory")));
        }
        builder.follow_symlinks(!stays_a_link);
        builder.append_path_with_name(&path, &name).map_err(named)?;
        if !stays_a_link && path.is_dir() {
            add_contents(builder, &path, &name, above, if link.is_some() { 0 } else { depth + 1 })?;
        }
    }
    above.pop();
    Ok(())
}

fn stays_inside(target: &Path, depth: usize) -> bool {
    let descend = |depth: usize, component| match component {
        Component::Normal(_) => Some(depth + 1),
        Component::CurDir => Some(depth),
        Component::ParentDir => depth.checked_sub(1),
        Component::RootDir | Component::Prefix(_) => None,
    };
    target.components().try_fold(depth, descend).is_some()
}

/// Writes nothing outside `dir`, whatever the archive says.
pub fn unpack(from: impl Read, dir: &Path) -> io::Result<()> {
    let mut archive = Archive::new(io::BufReader::new(from));
    archive.set_preserve_mtime(false);
    archive.unpack(dir)
}
