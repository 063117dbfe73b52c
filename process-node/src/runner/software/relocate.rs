//! Makes an environment work at another path than the one at which it was built.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::symlink;
use std::path::Path;

use memchr::memmem;
use walkdir::WalkDir;

const PIECE: usize = 1 << 20;

/// Replaces the path `old` with `root` in the files and links under `root`.
pub(super) fn relocate(root: &Path, old: &str) -> io::Result<()> {
    let new = root.as_os_str().as_encoded_bytes();
    for entry in WalkDir::new(root) {
        let entry = entry?;
        let path = entry.path();
        if entry.path_is_symlink() {
            if let Ok(inside) = fs::read_link(path)?.strip_prefix(old) {
                fs::remove_file(path).and_then(|()| symlink(root.join(inside), path))?;
            }
        // Python corrects the path in a compiled module as it loads that.
        } else if entry.file_type().is_file() && path.extension().is_none_or(|it| it != "pyc") && mentions(path, old)? {
            let (bytes, modified) = (fs::read(path)?, entry.metadata()?.modified()?);
            let too_long = || io::Error::other(format!("the path of the home is too long for {}", path.display()));
            fs::write(path, replaced(&bytes, old.as_bytes(), new).ok_or_else(too_long)?)?;
            File::open(path)?.set_modified(modified)?;
        }
    }
    Ok(())
}

fn mentions(path: &Path, text: &str) -> io::Result<bool> {
    let (file, mut piece) = (File::open(path)?, Vec::new());
    while (&file).take(PIECE as u64).read_to_end(&mut piece)? > 0 {
        if memmem::find(&piece, text.as_bytes()).is_some() {
            return Ok(true);
        }
        piece.drain(..piece.len().saturating_sub(text.len()));
    }
    Ok(false)
}

/// A binary keeps its layout: each of its strings is padded to its old length. `None` if one would grow.
fn replaced(bytes: &[u8], old: &[u8], new: &[u8]) -> Option<Vec<u8>> {
    let (is_binary, finder, mut all) = (bytes.contains(&0), memmem::Finder::new(old), Vec::with_capacity(bytes.len()));
    for string in bytes.split_inclusive(|&byte| byte == 0) {
        let (end, mut taken) = (all.len() + string.len(), 0);
        for at in finder.find_iter(string) {
            all.extend([&string[taken..at], new].concat());
            taken = at + old.len();
        }
        all.extend(&string[taken..]);
        if is_binary {
            (all.len() <= end).then(|| all.resize(end, 0))?;
        }
    }
    Some(all)
}

#[cfg(test)]
mod tests {
    use super::replaced;

    #[test]
    fn text_may_change_its_length_and_a_binary_may_not() {
        assert_eq!(replaced(b"#!/old/bin:/old", b"/old", b"/longer").unwrap(), b"#!/longer/bin:/longer");
        assert_eq!(replaced(b"\x7f\0/old/a:/old/b\0x", b"/old", b"/n").unwrap(), b"\x7f\0/n/a:/n/b\0\0\0\0\0x");
        assert_eq!(replaced(b"/old\0", b"/old", b"/longer"), None);
    }
}
