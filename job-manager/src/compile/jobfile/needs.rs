//! Reads what a step asks of a host: `mem`, `gpus`, `resources`, `on` and `class`.

use std::collections::BTreeSet;

use apollo_shared::model::named::{Named, Units, check_name};
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::sharing::Class;
use apollo_shared::stored::spec::{Field, Quantity, Size, Step, labels};

use super::Problems;
use super::value::Entry;
use crate::plan::{Axes, Point, Space};

/// Tasks of one size wait together, and each size costs the manager a little in every placement.
const MOST_SIZES: usize = 1_000;

pub(super) fn mem(entry: &Entry, problems: &mut Problems) -> Vec<Bytes> {
    let items = entry.items();
    if !(1..=Step::MOST_MEM_TIERS).contains(&items.len()) {
        return entry
            .expected(problems, &format!("a size, or a list of up to {}", Step::MOST_MEM_TIERS))
            .unwrap_or_default();
    }
    let size = |item: &Entry| match item.parsed(problems)? {
        size if size < Size::LEAST_MEM => item.expected(problems, "at least 1M; leave it out for no limit"),
        size => Some(size),
    };
    let sizes: Vec<_> = items.iter().filter_map(size).collect();
    if !sizes.is_sorted_by(|a, b| a < b) {
        entry.expected::<()>(problems, "a rising list, such as [\"8G\", \"32G\"]");
    }
    sizes
}

pub(super) fn gpus(entry: &Entry, problems: &mut Problems) -> Option<Units> {
    let gpus: Units = entry.parsed(problems)?;
    if gpus == gpus.in_devices() {
        Some(gpus)
    } else {
        entry.expected(problems, "a whole number, or a part of one GPU")
    }
}

/// A step's named resources, sorted by name. An amount of zero removes a resource that the defaults ask for.
pub(super) fn resources(entries: &[Entry], problems: &mut Problems) -> Vec<(String, Units)> {
    let read = |entry: &Entry| match check_name(entry.key) {
        Ok(()) => Some((entry.key.to_owned(), entry.parsed(problems).filter(|&amount| amount > Units(0))?)),
        Err(reason) => problems.error(entry.key_span.clone(), reason).none(),
    };
    let mut amounts: Vec<_> = entries.iter().filter_map(read).collect();
    if let Some(last) = entries.last().filter(|_| amounts.len() >= Named::KINDS) {
        problems.error(last.key_span.clone(), format!("a host has at most {} named resources", Named::KINDS - 1));
    }
    amounts.sort();
    amounts
}

/// One entry of `on`: a value, a list of which any will do, or `{ not = … }` with either.
pub(super) fn label(entry: &Entry, problems: &mut Problems) -> Option<(String, String)> {
    let is_negated = entry.value().is_table();
    let values = match &if is_negated { entry.table(problems) } else { vec![entry.clone()] }[..] {
        [only] if !is_negated || only.key == "not" => only.items(),
        _ => Vec::new(),
    };
    if values.is_empty() || entry.key.contains('\0') {
        return entry.expected(problems, "a value, a list of values, or { not = … }");
    }
    let values = values.iter().map(|value| value.text(problems)).collect::<Option<Vec<_>>>()?;
    Some((entry.key.into(), labels::condition(&values, is_negated)))
}

pub(super) fn class(entry: &Entry, problems: &mut Problems) -> Option<Class> {
    match entry.text(problems)? {
        "auto" => None,
        "regular" => Some(Class::Regular),
        "opportunistic" => Some(Class::Opportunistic),
        _ => entry.expected(problems, "auto, regular or opportunistic"),
    }
}

/// Checks the cells that give a step's tasks their resources, and makes the largest of each the step's own.
pub(super) fn check_sizes(step: &mut Step, axes: &Axes, entries: &[&Entry], problems: &mut Problems) {
    let (mut largest, mut sizes) = (Size::default(), BTreeSet::new());
    let known = Vec::from_iter(step.sized_by.iter().zip(entries).filter(|((_, field), _)| !axes.grows(field.axis)));
    let rows = Space::new(axes, known.iter().map(|((_, field), _)| field.axis));
    let is_settled = |rule: &&Vec<_>| rule.iter().all(|(axis, _)| rows.has(*axis));
    let exclusions = Vec::from_iter(step.exclude.iter().filter(is_settled).cloned());
    let read = |point: &Point| {
        let mut size = Size::default();
        for &(&(quantity, field), entry) in known.iter().filter(|_| !axes.excludes(&exclusions, point)) {
            if let Err(reason) = size.read(quantity, &axes.value(field, point)) {
                let (column, row) = (axes.name(field), axes.value(Field { column: None, ..field }, point));
                problems
                    .error(entry.span(), format!("in the row `{row}`, `{column}` cannot be `{}`: {reason}", entry.key));
                return false;
            }
        }
        let Size { cpus, mem, gpus, timeout } = largest;
        largest = Size {
            cpus: cpus.max(size.cpus),
            mem: mem.max(size.mem),
            gpus: gpus.max(size.gpus),
            timeout: timeout.max(size.timeout),
        };
        sizes.insert(size);
        sizes.len() <= MOST_SIZES
    };
    rows.visit_while(axes, &Point::default(), read);
    if let Some((_, entry)) = known.first().filter(|_| sizes.len() > MOST_SIZES) {
        let message = format!("the tasks of step `{}` are over the limit of {MOST_SIZES} different sizes", step.name);
        problems.error(entry.span(), message).help("round the amounts up");
    }
    (step.cpus, step.gpus) = (largest.cpus.unwrap_or(step.cpus), largest.gpus.unwrap_or(step.gpus));
    step.timeout = largest.timeout.or(step.timeout);
    if step.sized_by.iter().any(|&(quantity, _)| quantity == Quantity::Mem) {
        step.mem = vec![largest.mem.unwrap_or(Size::LEAST_MEM)];
    }
}
