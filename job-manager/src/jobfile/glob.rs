//! Finds an axis's values among file names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

use super::names::is_identifier;

const MAX_DEPTH: usize = 64;
const MAX_VISITS: usize = 20_000_000;

/// What `{axis}` stands for in each match, or the whole path if the pattern has no `{axis}`. Sorted, each once.
pub(super) fn values(pattern: &str, axis: &str, dir: &Path) -> Result<Vec<String>, String> {
    let components: Vec<_> = pattern.split('/').filter(|component| !component.is_empty()).collect();
    if components.len() > MAX_DEPTH {
        return Err(format!("the glob is more than {MAX_DEPTH} folders deep"));
    }
    let hole = format!("{{{axis}}}");
    let mut search = Search { dir, hole, folders_only: pattern.ends_with('/'), found: BTreeSet::new(), visits: 0 };
    search.descend(PathBuf::from(if pattern.starts_with('/') { "/" } else { "" }), &components, None)?;
    Ok(search.found.into_iter().collect())
}

struct Search<'a> {
    dir: &'a Path,
    hole: String,
    folders_only: bool,
    found: BTreeSet<String>,
    visits: usize,
}

impl Search<'_> {
    fn descend(&mut self, path: PathBuf, components: &[&str], value: Option<&str>) -> Result<(), String> {
        let full = self.dir.join(&path);
        let Some((&component, rest)) = components.split_first() else {
            if if self.folders_only { full.is_dir() } else { full.exists() } {
                let path = path.to_str().ok_or_else(|| format!("the name of {} is not UTF-8", path.display()))?;
                self.found.insert(value.unwrap_or(path).to_owned());
            }
            return Ok(());
        };
        if !component.contains(['*', '?', '[', '{', '\\']) {
            return self.descend(path.join(component), rest, value);
        }
        let names = self.list(&full, component.starts_with('.'))?;
        if component == "**" {
            self.descend(path.clone(), if rest.is_empty() { &["*"] } else { rest }, value)?;
            // Links are not followed here, since they may form a loop.
            let folders =
                names.iter().filter(|name| full.join(name).symlink_metadata().is_ok_and(|meta| meta.is_dir()));
            return folders.into_iter().try_for_each(|name| self.descend(path.join(name), components, value));
        }
        let whole = self.matcher(component, value)?;
        let around = match component.split_once(&self.hole).filter(|_| value.is_none()) {
            Some((before, after)) => Some((self.matcher(before, None)?, self.matcher(after, None)?)),
            None => None,
        };
        for name in names.iter().filter(|name| whole.is_match(name)) {
            let text = name.to_string_lossy();
            match &around {
                None => self.descend(path.join(name), rest, value)?,
                Some((before, after)) => {
                    if let Some(value) = capture(&text, before, after) {
                        self.descend(path.join(name), rest, Some(value))?;
                    }
                }
            }
        }
        Ok(())
    }

    fn list(&mut self, folder: &Path, hidden_too: bool) -> Result<Vec<PathBuf>, String> {
        if !folder.is_dir() {
            return Ok(Vec::new());
        }
        let entries = folder.read_dir().and_then(|entries| entries.collect::<Result<Vec<_>, _>>());
        let entries = entries.map_err(|error| format!("cannot list {}: {error}", folder.display()))?;
        self.visits += entries.len();
        if self.visits > MAX_VISITS {
            return Err(format!("the glob would look at more than {MAX_VISITS} names"));
        }
        let names = entries.iter().map(|entry| entry.file_name());
        Ok(names.filter(|name| hidden_too || !name.as_encoded_bytes().starts_with(b".")).map(PathBuf::from).collect())
    }

    /// Our own hole is `value` once that is known. Any other `{name}` matches anything.
    fn matcher(&self, mut text: &str, value: Option<&str>) -> Result<GlobMatcher, String> {
        let mut glob = String::new();
        while let Some(open) = text.find('{') {
            glob.push_str(&text[..open]);
            text = &text[open..];
            let hole =
                text.find('}').map(|close| &text[..=close]).filter(|hole| is_identifier(&hole[1..hole.len() - 1]));
            match (hole, value) {
                (Some(hole), Some(value)) if hole == self.hole => {
                    glob.push_str(&globset::escape(value).replace('\\', r"\\"))
                }
                (Some(_), _) => glob.push_str("?*"),
                (None, _) => glob.push('{'),
            }
            text = &text[hole.map_or(1, str::len)..];
        }
        glob.push_str(text);
        let glob = GlobBuilder::new(&glob).literal_separator(true).empty_alternates(true).build();
        glob.map(|glob| glob.compile_matcher()).map_err(|error| error.kind().to_string())
    }
}

/// The earliest and then longest part of `name` that lies between matches of `before` and `after`.
fn capture<'a>(name: &'a str, before: &GlobMatcher, after: &GlobMatcher) -> Option<&'a str> {
    let cuts = || (0..=name.len()).filter(|&cut| name.is_char_boundary(cut));
    let start = cuts().find(|&start| before.is_match(&name[..start]))?;
    let end = cuts().rfind(|&end| end > start && after.is_match(&name[end..]))?;
    Some(&name[start..end])
}
