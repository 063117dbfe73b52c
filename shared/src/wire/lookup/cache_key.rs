//! Computes a task's cache key, and explains why two keys differ.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use crate::model::fields::FieldHasher;
use crate::stored::reuse::CacheKey;
use crate::wire::peer::message::{PathPiece, Variable, Work};

impl CacheKey {
    /// Whether the task has a cache key. It has none unless it declares all that it reads and writes.
    pub fn exists_for(work: &Work) -> bool {
        work.in_place.is_none() && work.host_inputs.is_empty() && !work.keeps_undeclared
    }

    pub fn of(work: &Work) -> Option<Self> {
        if !Self::exists_for(work) {
            return None;
        }
        let mut fields = FieldHasher::new("recipe");
        work.program.hash_command(&mut fields);
        if let Some(umask) = work.umask {
            fields.add_number("umask", umask);
        }
        if work.has_checkpoint {
            fields.add("checkpoint", "kept");
        }
        if work.has_stdin {
            fields.add("stdin", "open");
        }
        if let Some(gang) = &work.gang {
            fields.add_number("hosts", gang.size);
        }
        if let Some(list) = &work.list {
            fields.add("axis", &list.axis).add_number("format", list.format as u32).add("path", &list.path);
            list.columns.iter().for_each(|column| _ = fields.add("column", column));
            list.key.iter().for_each(|&column| _ = fields.add_number("key", column));
            for member in &list.members {
                fields.add("member", "");
                member.iter().for_each(|piece| match piece {
                    PathPiece::Text(text) => _ = fields.add("text", text),
                    PathPiece::Cell(column) => _ = fields.add_number("cell", column.map_or(0, |column| column + 1)),
                });
            }
        }
        // The order of a job file's keys must not change the hash. The order of outputs does, since they are identified
        // by position.
        for (name, value) in env(work) {
            fields.add("env", name).add("value", &*value);
        }
        for (name, variable) in variables(work) {
            fields.add("variable", name);
            match variable {
                Variable::One(value) => _ = fields.add("value", value),
                Variable::List(items) => items.iter().for_each(|item| _ = fields.add("item", item)),
            }
        }
        let mut inputs = Vec::from_iter(&work.inputs);
        inputs.sort_by_key(|input| &input.path);
        for input in inputs {
            let kind = if input.blob.is_archive() { "input directory" } else { "input" };
            fields.add(kind, &input.path).add("contents", input.blob.contents().0).add_number("mode", input.blob.mode);
        }
        for output in &work.outputs {
            fields.add(if output.directory { "output directory" } else { "output" }, &output.path);
        }
        Some(Self(fields.finish()))
    }
}

/// The task's axes and paths, and the parameters and columns that it may read, without what follows from those.
fn variables(work: &Work) -> BTreeMap<&String, &Variable> {
    // The unread ones are listed in the order of all.
    let mut unread = work.unread.iter().peekable();
    let counted = work.variables.iter().filter(|(name, _)| unread.next_if_eq(&name).is_none());
    counted.filter(|(name, _)| !Variable::is_derived(name)).map(|(name, value)| (name, value)).collect()
}

/// The variables that count for the cache key: the step's own, and those exported ones that its command mentions.
fn env(work: &Work) -> BTreeMap<&String, Cow<'_, str>> {
    let exported = work.environment.iter().flat_map(|exported| {
        let mentioned: BTreeSet<_> = work.program.mentions().filter(|&name| name != "PWD").collect();
        exported.iter().filter(move |(name, _)| mentioned.contains(name.as_str()))
    });
    let own = work.program.env.iter().map(|(name, value)| (name, value.into()));
    exported.map(|(name, value)| (name, value.to_string_lossy())).chain(own).collect()
}

/// Describes, for the user, the first difference between two tasks that changes their [`CacheKey`].
pub fn difference(before: &Work, now: &Work) -> Option<String> {
    /// Describes the first name that one side lacks or has another value for.
    fn first<T: PartialEq>(what: &str, [before, now]: [BTreeMap<&String, T>; 2]) -> Option<String> {
        now.keys().chain(before.keys()).find_map(|&name| match (before.get(name), now.get(name)) {
            (None, _) => Some(format!("its {what} `{name}` is new")),
            (_, None) => Some(format!("its {what} `{name}` is gone")),
            (before, now) => (before != now).then(|| format!("its {what} `{name}` has changed")),
        })
    }
    if (&before.program.run, &before.program.setup) != (&now.program.run, &now.program.setup) {
        return Some("its command has changed".into());
    }
    if before.program.software != now.program.software {
        return Some("its software has changed".into());
    }
    if before.gang != now.gang {
        return Some("its number of hosts has changed".into());
    }
    if before.umask != now.umask {
        return Some("your umask has changed".into());
    }
    let both = [before, now];
    let inputs =
        both.map(|work| work.inputs.iter().map(|file| (&file.path, (file.blob.contents(), file.blob.mode))).collect());
    let outputs =
        both.map(|work| (0..).zip(&work.outputs).map(|(place, file)| (&file.path, (place, file.directory))).collect());
    let variables = both.map(variables);
    first("input", inputs)
        .or_else(|| first("output", outputs))
        .or_else(|| first("variable", both.map(env)))
        .or_else(|| first("variable", variables))
}
