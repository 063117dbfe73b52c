//! What lets a task take another's outputs for its own.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::codec::STORED;
use crate::files::{Blob, Versions};
use crate::ids::{HostId, JobId};
use crate::message::Work;

/// A hash of all that a task's outputs follow from: its command, its variables, and its files with their contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Recipe(pub [u8; 16]);

impl Recipe {
    /// `None` for a task that runs in place or reads the host's own files, since what it reads is not known.
    pub fn of(work: &Work) -> Option<Self> {
        if work.in_place.is_some() || !work.host_inputs.is_empty() {
            return None;
        }
        // The order of a job file's keys must not count. That of outputs does, since they are told by position.
        let (env, mut variables) = (env(work), Vec::from_iter(&work.variables));
        let mut inputs: Vec<_> = work.inputs.iter().map(|input| (&input.path, input.blob)).collect();
        variables.sort_unstable_by_key(|(name, _)| name);
        inputs.sort_by_key(|&(path, _)| path);
        let outputs: Vec<_> = work.outputs.iter().map(|output| (&output.path, output.directory)).collect();
        let bytes = STORED.encode(&(&work.program.run, &work.program.setup, env, variables, inputs, outputs));
        // Without the version byte, so that results outlive a new format.
        blake3::hash(&bytes[1..]).as_bytes().first_chunk().copied().map(Self)
    }
}

/// The step's own, over those exported variables that its command mentions.
fn env(work: &Work) -> BTreeMap<&String, Cow<'_, str>> {
    let exported = work.environment.iter().flat_map(|exported| {
        let mentioned: BTreeSet<_> = work.program.mentions().filter(|&name| name != "PWD").collect();
        exported.iter().filter(move |(name, _)| mentioned.contains(name.as_str()))
    });
    let own = work.program.env.iter().map(|(name, value)| (name, value.into()));
    exported.map(|(name, value)| (name, value.to_string_lossy())).chain(own).collect()
}

/// The newest success of a recipe. Its hosts may have dropped the files since.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Precedent {
    pub job: JobId,
    pub outputs: Vec<Blob>,
    pub holders: Vec<HostId>,
}

/// How a task came to succeed without an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reuse {
    /// The one in which the command really ran.
    pub job: JobId,
    pub recipe: Recipe,
    pub read: Versions,
}

/// The first thing in a [`Recipe`] by which two tasks differ, for people.
pub fn difference(before: &Work, now: &Work) -> Option<String> {
    /// The first name that one side lacks or has another value for, and which it is.
    fn first<T: PartialEq>(sides: [BTreeMap<&String, T>; 2]) -> Option<(&String, &'static str)> {
        let [before, now] = sides;
        now.keys().chain(before.keys()).find_map(|&name| match (before.get(name), now.get(name)) {
            (None, _) => Some((name, "is new")),
            (_, None) => Some((name, "is gone")),
            (before, now) => (before != now).then_some((name, "has changed")),
        })
    }
    let both = [before, now];
    let inputs = || first(both.map(|work| work.inputs.iter().map(|input| (&input.path, input.blob)).collect()));
    let outputs =
        || {
            first(both.map(|work| {
                (0..).zip(&work.outputs).map(|(place, file)| (&file.path, (place, file.directory))).collect()
            }))
        };
    let env = || first(both.map(env));
    let variables = || first(both.map(|work| work.variables.iter().map(|(name, value)| (name, value)).collect()));
    if (&before.program.run, &before.program.setup) != (&now.program.run, &now.program.setup) {
        return Some("its command has changed".into());
    }
    let files = inputs().map(|found| ("input", found)).or_else(|| Some(("output", outputs()?)));
    let (what, (name, how)) = files.or_else(|| Some(("variable", env().or_else(variables)?)))?;
    Some(format!("its {what} `{name}` {how}"))
}
