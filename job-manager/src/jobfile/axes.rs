//! Reads `[axes]`.

use std::path::Path;

use apollo_shared::resources::Bytes;
use apollo_shared::spec::{Axis, Values};
use rustc_hash::{FxHashMap, FxHashSet};

use super::problem::Problems;
use super::value::Entry;
use super::{glob, names, range, read_text};

const KINDS: [&str; 4] = ["range", "glob", "lines", "csv"];
const MAX_LIST_FILE: Bytes = Bytes::mib(48);
const MAX_COLUMNS: usize = 1_000;

/// An axis with a problem stands in with no values, so that the steps can still be checked.
pub(super) fn read(entries: &[Entry], dir: &Path, problems: &mut Problems) -> Vec<Axis> {
    let read_one = |entry: &Entry| {
        names::check_variable(entry.key, entry.key_span.clone(), problems);
        let mut axis = Axis { name: entry.key.to_owned(), values: Values::List(Vec::new()), columns: Vec::new() };
        if let Some(Err(reason)) = fill(&mut axis, entry, dir, problems) {
            problems.error(entry.span(), format!("axis `{}`: {reason}", entry.key));
        }
        axis
    };
    entries.iter().map(read_one).collect()
}

fn fill(axis: &mut Axis, entry: &Entry, dir: &Path, problems: &mut Problems) -> Option<Result<(), String>> {
    let shape = "a list, or a table with one of `range`, `glob`, `lines` and `csv`";
    let listed = if entry.value().is_array() {
        let values = entry.items().iter().map(|item| item.text(problems).map(str::to_owned)).collect::<Option<_>>()?;
        non_empty(values, || "the list is empty".into())
    } else if entry.value().is_table() {
        let kinds = entry.table(problems);
        let [kind] = kinds.as_slice() else { return entry.expected(problems, shape) };
        let text = kind.text(problems)?;
        match kind.key {
            "range" => return Some(range::parse(text).map(|values| axis.values = values)),
            "csv" => return Some(read_sheet(axis, &dir.join(text))),
            "glob" => glob::values(text, entry.key, dir)
                .and_then(|values| non_empty(values, || format!("no file matches `{text}` in {}", dir.display()))),
            "lines" => read_lines(&dir.join(text)),
            _ => {
                kind.unknown(problems, &KINDS);
                return None;
            }
        }
    } else {
        return entry.expected(problems, shape);
    };
    Some(listed.map(|mut values| {
        let mut seen = FxHashSet::default();
        let first_time: Vec<_> = values.iter().map(|value| seen.insert(value.as_str())).collect();
        if let Some(repeat) = first_time.iter().position(|first| !first) {
            let message = format!("axis `{}` has `{}` more than once; each value runs once", entry.key, values[repeat]);
            problems.warn(entry.span(), message);
        }
        let mut first_time = first_time.into_iter();
        values.retain(|_| first_time.next() == Some(true));
        axis.values = Values::List(values);
    }))
}

fn non_empty(values: Vec<String>, reason: impl FnOnce() -> String) -> Result<Vec<String>, String> {
    if values.is_empty() { Err(reason()) } else { Ok(values) }
}

fn read_list_file(path: &Path, what: &str) -> Result<String, String> {
    let text = read_text(path, MAX_LIST_FILE, what)?;
    if text.contains('\0') {
        Err(format!("{} holds NUL bytes, so it is not UTF-8 text", path.display()))
    } else {
        Ok(text)
    }
}

fn read_lines(path: &Path) -> Result<Vec<String>, String> {
    let text = read_list_file(path, "list of lines")?;
    let lines = text.lines().filter(|line| !line.trim().is_empty()).map(str::to_owned);
    non_empty(lines.collect(), || format!("{} has no lines", path.display()))
}

fn read_sheet(axis: &mut Axis, path: &Path) -> Result<(), String> {
    let text = read_list_file(path, "sheet")?;
    let file = path.display();
    let mut reader = csv::ReaderBuilder::new().flexible(true).from_reader(text.as_bytes());
    let header = reader.headers().map_err(|error| format!("{file}: {error}"))?;
    if header.len() > MAX_COLUMNS {
        return Err(format!("{file} is over the limit of {MAX_COLUMNS} columns"));
    }
    let mut columns: Vec<_> = header.iter().map(|title| (names::from_title(title), Vec::new())).collect();
    let key = columns.iter().position(|(name, _)| name.eq_ignore_ascii_case(&axis.name)).unwrap_or(0);
    let mut lines = FxHashMap::default();
    for row in reader.records() {
        let row = row.map_err(|error| format!("{file}: {error}"))?;
        let line = row.position().map_or(0, csv::Position::line);
        if row.iter().all(|cell| cell.trim().is_empty()) {
            continue;
        }
        if row.len() != columns.len() {
            return Err(format!("{file}, line {line}: {} cells under a header of {}", row.len(), columns.len()));
        }
        if row[key].is_empty() {
            return Err(format!("{file}, line {line}: the column `{}` names each row, but is empty", columns[key].0));
        }
        if let Some(earlier) = lines.insert(row[key].to_owned(), line) {
            let (value, column) = (&row[key], &columns[key].0);
            return Err(format!(
                "{file}, lines {earlier} and {line}: `{column}` names each row, but both are `{value}`"
            ));
        }
        columns.iter_mut().zip(&row).for_each(|((_, cells), cell)| cells.push(cell.to_owned()));
    }
    if lines.is_empty() {
        return Err(format!("{file} has no rows under its header"));
    }
    axis.values = Values::List(columns[key].1.clone());
    columns.retain(|(name, _)| !name.is_empty() && *name != axis.name);
    let mut seen = FxHashSet::default();
    if let Some((name, _)) = columns.iter().find(|(name, _)| !seen.insert(name)) {
        return Err(format!("{file} has two columns named `{name}`"));
    }
    axis.columns = columns;
    Ok(())
}
