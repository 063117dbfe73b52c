//! Reads what a `[service.NAME]` has beyond a step, and checks what uses it.

use apollo_shared::model::ids::AxisId;
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::spec::{Axis, JobSpec, Probe, Service, Step, Values};

use crate::compile::jobfile::problem::Problems;
use crate::compile::jobfile::value::Entry;
use crate::compile::jobfile::{Place, script};
use crate::plan::{Plan, path};

pub(super) const KEYS: [&str; 2] = ["replicas", "ready"];
/// The keys of a step that make no sense for a service.
pub(super) const REFUSED: [&str; 10] =
    ["each", "exclude", "out", "keep", "estimate", "max_parallel", "partial", "once", "optional", "hosts"];
/// The keys that mean something else for a service, so that it does not take them from `[defaults]`.
pub(super) const OWN: [&str; 5] = ["after", "timeout", "retries", "uses", "in"];
const MOST_REPLICAS: u32 = 1_000;
const PATIENCE: Micros = Micros::from_secs(60);

/// Makes a service of a step, and adds the axis of its replicas.
pub(super) fn convert(
    step: &mut Step,
    entry: &Entry,
    own: &[Entry],
    spec: &JobSpec,
    axes: &mut Vec<Axis>,
    problems: &mut Problems,
) {
    if !path::is_identifier(entry.key) {
        problems
            .error(entry.key_span.clone(), "a service's name goes into variables, so use only letters, digits and `_`");
    } else if spec.steps.iter().any(|other| other.name == step.name) {
        problems.error(entry.key_span.clone(), format!("`{}` is both a step and a service", step.name));
    }
    if step.inputs.iter().any(|input| path::fields(&input.pattern).next().is_some()) {
        problems
            .error(entry.key_span.clone(), "a service's input cannot have an axis in its path")
            .help("name its folder");
    }
    let get = |key: &str| own.iter().find(|entry| entry.key == key);
    let replicas = get("replicas").and_then(|count| count.integer(problems, 1..=MOST_REPLICAS)).unwrap_or(1);
    let probe = get("ready").and_then(|ready| probe(ready, problems)).unwrap_or(Probe::Tcp);
    let patience = step.timeout.take().unwrap_or(PATIENCE);
    step.service = Some(Box::new(Service { name: step.name.clone(), probe, patience, is_removed: false }));
    step.class = step.class.or(Some(Class::Regular));
    step.retries = if get("retries").is_some() { step.retries } else { 2 };
    // Each version of a service keeps the parameters that it was applied with.
    let only = step.params.replace(Vec::new());
    let given = (0..).zip(&spec.params).filter(|(at, _)| only.as_ref().is_none_or(|only| only.contains(at)));
    std::sync::Arc::make_mut(&mut step.program).env.splice(..0, given.map(|(_, param)| param.clone()));
    step.each = vec![AxisId(axes.len() as u32)];
    let values = Values::List((1..=replicas).map(|number| number.to_string()).collect());
    axes.push(Axis { name: "replica".into(), values, ..Axis::default() });
}

fn probe(ready: &Entry, problems: &mut Problems) -> Option<Probe> {
    const FORMS: &str = "\"tcp\", { http = \"/path\" }, or a script";
    if !ready.value().is_table() {
        return match ready.value().as_str().map(str::trim) {
            Some("tcp") => Some(Probe::Tcp),
            Some("" | "http") | None => ready.expected(problems, FORMS),
            Some(_) => Some(Probe::Script(script::tidy(ready.text(problems)?))),
        };
    }
    match &ready.table(problems)[..] {
        [http] if http.key == "http" => match http.text(problems)? {
            path if path.starts_with('/') && path.chars().all(|c| c.is_ascii_graphic()) => {
                Some(Probe::Http(path.into()))
            }
            _ => http.expected(problems, "a path that starts with `/`, with no spaces"),
        },
        _ => ready.expected(problems, FORMS),
    }
}

/// Refuses to wait for a service's end, and a service that could start only after something which uses it.
pub(in crate::compile::jobfile) fn check_order(plan: &Plan, places: &[Place], problems: &mut Problems) {
    let services = Vec::from_iter(plan.steps().filter(|(_, step)| step.service.is_some()));
    for (id, step) in plan.steps().take_while(|_| !services.is_empty()) {
        if let Some((_, service)) = services.iter().find(|(service, _)| step.after.contains(service)) {
            let message = format!("`{}` is a service and does not end, so nothing can come after it", service.name);
            problems
                .error(places[id.index()].step.clone(), message)
                .help(format!("write `uses = [\"{}\"]`", service.name));
        }
    }
    for &(id, step) in &services {
        if plan.prerequisites([id]).contains(&id) {
            let message = format!("service `{}` needs something that uses it, so neither could start", step.name);
            problems.error(places[id.index()].step.clone(), message);
        }
    }
}
