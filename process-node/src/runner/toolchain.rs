//! Hashes the programs, absolute files and variables that a command names, as this host has them. A cached result is
//! valid for a task only while that hash is the same. See [`Toolchain`](apollo_shared::stored::reuse::Toolchain).

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use apollo_shared::model::fields::FieldHasher;
use apollo_shared::model::files::Digest;
use apollo_shared::model::mentions::Mentions;
use apollo_shared::model::program::{Program, is_exportable};
use apollo_shared::model::readable::Readable;
use apollo_shared::wire::lookup::TaskValues;
use parking_lot::Mutex;
use walkdir::WalkDir;

use super::DEFAULT_PATH;
use super::environment::Environment;
use crate::store::stamp::{self, Memo};

/// A larger file is identified by its size and modification time.
const LARGEST_HASHED: u64 = 256 << 20;
const LARGEST_SCRIPT: u64 = 1 << 20;
/// How many scripts are read for the programs that they call in turn.
const MOST_SCRIPTS: usize = 32;
const WILDCARDS: [char; 3] = ['*', '?', '['];
const MOST_MATCHES: usize = 100_000;
const LONGEST_PATH: usize = 4_096;
/// Variables that every shell sets anew, so they are left out of the hash.
const VOLATILE: [&str; 4] = ["PWD", "OLDPWD", "SHLVL", "_"];
const SYSTEM_FOLDERS: [&str; 6] = ["/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/share"];
const SHELL_ENDINGS: [&str; 2] = ["sh", "bash"];
const OTHER_ENDINGS: [&str; 8] = ["py", "R", "r", "pl", "rb", "jl", "js", "awk"];

/// A file's hash, and what it mentions if it is a script.
type Found = (Digest, Option<Arc<Mentions>>);

static FILES: Memo<Found> = Memo::new();
/// For each program, whether it may read each variable that it has been asked about.
static READS: Memo<Arc<Mutex<HashMap<String, bool>>>> = Memo::new();

/// If the file is a script: its text, and whether its extension says that it is a shell script.
pub fn script_at(path: &Path) -> Option<(String, bool)> {
    path.metadata().ok().filter(|meta| meta.is_file() && meta.len() <= LARGEST_SCRIPT)?;
    let ending = path.extension().and_then(|ending| ending.to_str()).unwrap_or_default();
    let (is_shell, mut start) = (SHELL_ENDINGS.contains(&ending), [0; 2]);
    let has_first_line = File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *b"#!";
    (is_shell || has_first_line || OTHER_ENDINGS.contains(&ending)).then_some(())?;
    Some((String::from_utf8_lossy(&fs::read(path).ok()?).into_owned(), is_shell))
}

/// Computes the toolchain hashes of one step's tasks.
pub(crate) struct Inspector<'a> {
    program: &'a Program,
    mentions: Vec<Arc<Mentions>>,
    environment: &'a Environment,
    /// The files looked up so far, by search path and name.
    found: HashMap<(String, String), Option<Found>>,
    /// Whether each of those may read each variable that the command itself does not.
    reads: HashMap<(String, String), bool>,
}

impl<'a> Inspector<'a> {
    pub fn new(program: &'a Program, scripts: Option<&Arc<Mentions>>, environment: &'a Environment) -> Self {
        let mentions = [Arc::new(Mentions::of_program(program))].into_iter().chain(scripts.cloned()).collect();
        Self { program, mentions, environment, found: HashMap::new(), reads: HashMap::new() }
    }

    pub fn hash(&mut self, values: &TaskValues) -> u64 {
        let own: HashMap<_, _> = self.program.env.iter().chain(&values.all).cloned().collect();
        let mut fields = FieldHasher::new("toolchain");
        if self.program.software.is_some() {
            // Nothing here tells which variables its programs read.
            for (name, value) in values.all.iter().filter(|(name, _)| values.unread.contains(name)) {
                fields.add("unread", name).add("value", value);
            }
        }
        if self.program.runs_in_image() {
            return u64::from_le_bytes(fields.finish());
        }
        let mut scope = Scope { assigned: own.clone(), environment: self.environment };
        let (mut files, mut variables) = (BTreeMap::new(), BTreeMap::new());
        let (mut read, mut written) = (HashSet::new(), HashSet::new());
        let (mut open, mut scripts) = (VecDeque::from(self.mentions.clone()), 0);
        // Absolute paths in the step's variables count, since a program may read them without the command naming them.
        let set = self.program.env.iter().map(|(_, value)| value);
        let mut named: Vec<_> = set.filter(|value| value.starts_with('/')).cloned().collect();
        while let Some(mentions) = open.pop_front() {
            let is_outside = |name: &&str| is_exportable(name) && !VOLATILE.contains(name) && !own.contains_key(*name);
            for name in mentions.variables().filter(is_outside) {
                variables.extend(self.environment.get(name).map(|value| (name.to_owned(), value)));
            }
            for word in &mentions.words {
                let name = named.push_mut(scope.read(word));
                // Assigning a path to a variable does not count as reading the file.
                let is_variable = |name: &str| scope.assigned.contains_key(name) && !name.starts_with('-');
                if name.starts_with('/') && !word.split_once('=').is_some_and(|(name, _)| is_variable(name)) {
                    read.insert(name.clone());
                }
            }
            written.extend(mentions.written.iter().map(|word| scope.expand(word)));
            let search = scope.get("PATH").unwrap_or(DEFAULT_PATH.into());
            for name in named.drain(..) {
                let found = self.found.entry((search.clone(), name.clone())).or_insert_with(|| find(&name, &search));
                for variable in values.unread.iter().filter(|_| found.is_some()) {
                    let reads = self.reads.entry((name.clone(), variable.clone()));
                    if *reads.or_insert_with(|| may_read(&name, &search, variable)) {
                        variables.extend(own.get(variable).map(|value| (variable.clone(), value.into())));
                    }
                }
                if let Some((digest, script)) = found
                    && files.insert(name, *digest).is_none()
                    && let Some(script) = script.as_ref().filter(|_| scripts < MOST_SCRIPTS)
                {
                    open.push_back(script.clone());
                    scripts += 1;
                }
            }
        }
        let is_read = |name: &String| !name.starts_with('/') || read.contains(name) || !written.contains(name);
        for (name, digest) in files.iter().filter(|(name, _)| is_read(name)) {
            fields.add("file", name).add("contents", digest.0);
        }
        for (name, value) in &variables {
            fields.add("variable", name).add("value", OsStr::as_encoded_bytes(value));
        }
        u64::from_le_bytes(fields.finish())
    }
}

/// The command's variables, as far as can be told from its words without running it.
struct Scope<'a> {
    assigned: HashMap<String, String>,
    environment: &'a Environment,
}

impl Scope<'_> {
    fn get(&self, name: &str) -> Option<String> {
        self.assigned.get(name).cloned().or_else(|| self.environment.get(name)?.into_string().ok())
    }

    /// The file that a word may name: the word itself, or the value in `NAME=value` or `--option=value`. Notes assignments.
    fn read(&mut self, word: &str) -> String {
        let Some((name, value)) = word.split_once('=').filter(|(name, _)| !name.contains(['/', '$'])) else {
            return self.expand(word);
        };
        let value = self.expand(value);
        if !value.is_empty() && !value.contains('$') {
            self.assigned.insert(name.into(), value.clone());
        }
        value
    }

    /// Fills in `~`, `$name`, `${name}` and `{name}`, where the variable is known.
    fn expand(&self, word: &str) -> String {
        let home = word.strip_prefix("~/").and_then(|rest| Some((self.get("HOME")? + "/", rest)));
        let (mut done, mut rest) = home.unwrap_or((String::new(), word));
        while let Some(at) = rest.find(['$', '{']).filter(|_| done.len() < LONGEST_PATH) {
            let inner = rest[at..].strip_prefix('$').unwrap_or(&rest[at..]);
            let (name, after) = match inner.strip_prefix('{') {
                Some(braced) => braced.split_once('}').unwrap_or(("", braced)),
                None => {
                    inner.split_at(inner.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(inner.len()))
                }
            };
            done += &rest[..at];
            done += &self.get(name).unwrap_or_else(|| rest[at..rest.len() - after.len()].into());
            rest = after;
        }
        done + rest
    }
}

fn regular(path: PathBuf) -> Option<(PathBuf, Metadata)> {
    path.metadata().ok().filter(Metadata::is_file).map(|meta| (path, meta))
}

fn on_path(name: &str, search: &str) -> Option<(PathBuf, Metadata)> {
    let folders = search.split(':').filter(|folder| folder.starts_with('/'));
    folders.filter_map(|folder| regular(Path::new(folder).join(name))).find(|(_, meta)| stamp::mode(meta) & 0o111 != 0)
}

/// Whether the program of this name may read one of a job's parameters or columns. The system's own programs know nothing
/// of those. Any other binary would have the name among its bytes.
fn may_read(name: &str, search: &str, variable: &str) -> bool {
    let found = if name.starts_with('/') { regular(name.into()) } else { on_path(name, search) };
    let Some((path, meta)) = found.filter(|(_, meta)| stamp::mode(meta) & 0o111 != 0) else { return false };
    if path.canonicalize().is_ok_and(|real| SYSTEM_FOLDERS.iter().any(|folder| real.starts_with(folder))) {
        return false;
    }
    let Ok(known) = READS.get(&meta, || Ok(Arc::default())) else { return true };
    *known.lock().entry(variable.into()).or_insert_with(|| match script_at(&path) {
        Some((text, _)) => Readable::by_script(&text).may_read(variable),
        None if meta.len() > LARGEST_HASHED => true,
        None => fs::read(&path).map_or(true, |bytes| memchr::memmem::find(&bytes, variable.as_bytes()).is_some()),
    })
}

/// Hashes the file at an absolute path, or the program with a bare name. Relative paths are inputs, and are ignored.
fn find(name: &str, search: &str) -> Option<Found> {
    let is_of_the_moment =
        ["/dev/", "/proc/", "/sys/"].iter().any(|top| name.starts_with(top) && !name.starts_with("/dev/shm/"));
    // A word with a wildcard in its first component is more likely a pattern of `sed` or `awk` than a glob.
    let is_glob = name.contains(WILDCARDS)
        && name.split('/').nth(1).is_some_and(|top| !top.is_empty() && !top.contains(WILDCARDS));
    let (path, meta) = match name.find('/') {
        Some(0) if !is_of_the_moment && is_glob && !Path::new(name).exists() => return Some((matches_of(name), None)),
        Some(0) if !is_of_the_moment => regular(name.into())?,
        None if name.starts_with(|c: char| c.is_alphanumeric() || c == '_') => on_path(name, search)?,
        _ => return None,
    };
    let by_stamp = || {
        let mut fields = FieldHasher::new("large file");
        Digest(fields.add_number("size", meta.len()).add("modified", stamp::modified(&meta).0.to_le_bytes()).finish())
    };
    let read = || -> io::Result<_> {
        let file = File::open(&path).ok().filter(|_| meta.len() <= LARGEST_HASHED);
        let script = script_at(&path).map(|(text, is_shell)| Arc::new(Mentions::of_scripts([(&*text, is_shell)])));
        Ok((file.map_or_else(|| Ok(by_stamp()), |file| stamp::digest(&file))?, script))
    };
    Some(FILES.get(&meta, read).unwrap_or_else(|_| (by_stamp(), None)))
}

/// Hashes the names, sizes and times of the files that an absolute glob may match: those at its depth, with its prefix
/// and suffix.
fn matches_of(glob: &str) -> Digest {
    let (start, rest) = glob.split_at(glob.find(WILDCARDS).unwrap_or(glob.len()));
    let (dir, depth) = (&start[..start.rfind('/').map_or(0, |end| end + 1)], rest.matches('/').count() + 1);
    let ending = glob.rsplit(['*', '?', ']']).next().unwrap_or_default();
    let walk = WalkDir::new(dir).max_depth(depth).follow_links(true).sort_by_file_name().into_iter();
    let walk = walk.filter_entry(|entry| {
        entry.depth() == 0 || entry.path().as_os_str().as_encoded_bytes().starts_with(start.as_bytes())
    });
    let mut fields = FieldHasher::new("glob");
    for entry in walk.take(MOST_MATCHES).flatten().filter(|entry| entry.depth() == depth) {
        let path = entry.path().as_os_str().as_encoded_bytes();
        let Ok(meta) = entry.path().metadata() else { continue };
        if meta.is_file() && path.ends_with(ending.as_bytes()) {
            let modified = stamp::modified(&meta).0.to_le_bytes();
            fields.add("path", path).add_number("size", meta.len()).add("modified", modified);
        }
    }
    Digest(fields.finish())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn scope(environment: &Environment) -> Scope<'_> {
        Scope { assigned: [("a".into(), "/x".into()), ("HOME".into(), "/h".into())].into(), environment }
    }

    #[test]
    fn words_are_read_with_the_variables_that_are_known_by_then() {
        let environment = Environment::default();
        let mut scope = scope(&environment);
        let words = ["$a/1", "${a}2", "{a}", "~/bin", "b=$a/y", "--in=$b/z", "$none/3", "${a%.*}"];
        assert_eq!(
            words.map(|word| scope.read(word)),
            ["/x/1", "/x2", "/x", "/h/bin", "/x/y", "/x/y/z", "$none/3", "${a%.*}"]
        );
    }

    proptest! {
        #[test]
        fn a_word_that_names_no_known_variable_stays_as_it_is(word in "[${}/é:q]{0,12}") {
            prop_assert_eq!(scope(&Environment::default()).expand(&word), word);
        }
    }
}
