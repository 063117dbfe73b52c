//! Reads `[defaults]` and each `[step.NAME]`.

mod service;
mod software;

use std::sync::Arc;

use apollo_shared::model::ids::{AxisId, StepId};
use apollo_shared::model::program::{Program, Run};
use apollo_shared::model::resources::MilliCpus;
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::spec::{Among, Exclusion, Field, Input, JobSpec, Output, Quantity, Source, Step, is_off};
use rustc_hash::{FxHashMap, FxHashSet};

use super::names::{self, Fields};
use super::problem::Problems;
use super::value::Entry;
use super::{Origin, Place, needs, script};
use crate::plan::{Axes, Space, path};

pub(super) use self::service::check_order;

pub(super) const KEYS: [&str; 31] = [
    "run",
    "each",
    "exclude",
    "in",
    "out",
    "after",
    "keep",
    "cpus",
    "mem",
    "gpus",
    "hosts",
    "resources",
    "class",
    "on",
    "estimate",
    "timeout",
    "retries",
    "max_parallel",
    "env",
    "setup",
    "partial",
    "once",
    "sandbox",
    "checkpoint",
    "when",
    "optional",
    "params",
    "image",
    "python",
    "conda",
    "uses",
];
/// The keys in which `{name}` may stand for an axis or a column.
pub(super) const WITH_FIELDS: [&str; 7] = ["in", "out", "when", "cpus", "mem", "gpus", "timeout"];
const MAX_RETRIES: u32 = 1_000;
const MAX_EACH: usize = 64;

pub(super) fn read(
    spec: &mut JobSpec,
    defaults: &[Entry],
    (steps, services): (&[Entry], &[Entry]),
    (origin, paired): (Origin, Option<AxisId>),
    problems: &mut Problems,
) -> Vec<Place> {
    let axes = Axes::new(spec.axes.clone());
    let reader = Reader {
        fields: Fields::new(&axes, axes.iter().any(|axis| axis.values.count() == 0 && axis.growth.is_none())),
        params: &spec.params,
        dir: std::path::Path::new(&*spec.dir),
        services: services.iter().map(|entry| entry.key).collect(),
        step_ids: steps.iter().chain(services).map(|entry| entry.key).zip((0..).map(StepId)).collect(),
        origin,
        paired,
    };
    check_keys(defaults, problems);
    let mut places = Vec::new();
    for entry in steps {
        if problems.is_full() {
            break;
        }
        let own = entry.table(problems);
        check_keys(&own, problems);
        let (step, place) = reader.step(entry, &Keys { defaults, own: &own }, problems);
        spec.steps.push(step);
        places.push(place);
    }
    let is_shared = |entry: &&Entry| !service::REFUSED.contains(&entry.key) && !service::OWN.contains(&entry.key);
    let (defaults, mut axes) = (Vec::from_iter(defaults.iter().filter(is_shared).cloned()), Vec::new());
    axes.extend(spec.axes.iter().take_while(|_| !services.is_empty()).cloned());
    let known = Vec::from_iter(KEYS.into_iter().filter(|key| !service::REFUSED.contains(key)).chain(service::KEYS));
    for entry in services {
        let (own, unknown): (Vec<_>, _) = entry.table(problems).into_iter().partition(|it| known.contains(&it.key));
        for key in unknown {
            match service::REFUSED.contains(&key.key) {
                true => _ = problems.error(key.key_span.clone(), format!("a service cannot have `{}`", key.key)),
                false => key.unknown(problems, &known),
            }
        }
        let (mut step, place) = reader.step(entry, &Keys { defaults: &defaults, own: &own }, problems);
        service::convert(&mut step, entry, &own, spec, &mut axes, problems);
        spec.steps.push(step);
        places.push(place);
    }
    if !services.is_empty() {
        spec.axes = axes.into();
    }
    places
}

fn check_keys(entries: &[Entry], problems: &mut Problems) {
    for entry in entries.iter().filter(|entry| !KEYS.contains(&entry.key)) {
        entry.unknown(problems, &KEYS);
    }
}

/// A step's keys on top of the defaults.
struct Keys<'a> {
    defaults: &'a [Entry<'a>],
    own: &'a [Entry<'a>],
}

impl<'a> Keys<'a> {
    fn get(&self, key: &str) -> Option<&'a Entry<'a>> {
        self.own.iter().chain(self.defaults).find(|entry| entry.key == key)
    }

    /// As [`Self::get`], unless the value is the name of an axis or a column.
    fn fixed(&self, key: &str) -> Option<&'a Entry<'a>> {
        self.get(key).filter(|entry| braced_name(entry).is_none())
    }

    fn items(&self, key: &str) -> Vec<Entry<'a>> {
        self.get(key).map(Entry::items).unwrap_or_default()
    }

    /// Tables merge name by name.
    fn table(&self, key: &str, problems: &mut Problems) -> Vec<Entry<'a>> {
        let tables = self.own.iter().chain(self.defaults).filter(|entry| entry.key == key);
        let mut seen = FxHashSet::default();
        tables.flat_map(|entry| entry.table(problems)).filter(|entry| seen.insert(entry.key)).collect()
    }

    fn pairs(&self, key: &str, problems: &mut Problems) -> Vec<(Entry<'a>, String)> {
        let entries = self.table(key, problems).into_iter();
        entries.filter_map(|entry| entry.text(problems).map(|text| (entry, text.to_owned()))).collect()
    }
}

struct Reader<'a> {
    fields: Fields<'a>,
    params: &'a [(String, String)],
    step_ids: FxHashMap<&'a str, StepId>,
    services: Vec<&'a str>,
    dir: &'a std::path::Path,
    origin: Origin<'a>,
    /// The axis that stands for all, if they are paired.
    paired: Option<AxisId>,
}

impl Reader<'_> {
    fn step(&self, entry: &Entry, keys: &Keys, problems: &mut Problems) -> (Step, Place) {
        let mut place = Place { step: entry.key_span.clone(), inputs: Vec::new(), outputs: Vec::new() };
        if entry.key.is_empty() || entry.key.len() > 200 || entry.key.contains(|c: char| c == '[' || c.is_control()) {
            let message = "a step's name must be 1 to 200 bytes long, without `[` or control characters";
            problems.error(place.step.clone(), message);
        }
        let mut step = Step {
            name: entry.key.to_owned(),
            program: Arc::new(program(entry, keys, problems)),
            each: self.paired.map_or_else(|| self.each(keys, problems), |axis| vec![axis]),
            after: keys.items("after").iter().filter_map(|item| self.step_id(item, entry, keys, problems)).collect(),
            cpus: keys.fixed("cpus").and_then(|cpus| cpus.parsed(problems)).unwrap_or(MilliCpus::whole(1)),
            mem: keys.fixed("mem").map(|mem| needs::mem(mem, problems)).unwrap_or_default(),
            gpus: keys.fixed("gpus").and_then(|gpus| needs::gpus(gpus, problems)).unwrap_or_default(),
            hosts: keys.get("hosts").and_then(|hosts| hosts.integer(problems, 1..=Step::MOST_HOSTS)).unwrap_or(0),
            resources: needs::resources(&keys.table("resources", problems), problems),
            class: keys.get("class").and_then(|class| needs::class(class, problems)),
            on: keys.table("on", problems).iter().filter_map(|label| needs::label(label, problems)).collect(),
            recipe: software::recipe(keys.own, keys.defaults, self.dir, problems).map(Box::new),
            uses: keys.items("uses").iter().filter_map(|item| self.service(item, problems)).collect(),
            estimate: keys.get("estimate").and_then(|estimate| estimate.parsed(problems)),
            timeout: keys.fixed("timeout").and_then(|timeout| match timeout.parsed(problems)? {
                Micros::ZERO => timeout.expected(problems, "more than zero; leave it out for no limit"),
                limit => Some(limit),
            }),
            retries: keys.get("retries").and_then(|retries| retries.integer(problems, 0..=MAX_RETRIES)).unwrap_or(0),
            max_parallel: keys.get("max_parallel").and_then(|cap| cap.integer(problems, 1..=u32::MAX)),
            partial: keys.get("partial").and_then(|partial| partial.flag(problems)).unwrap_or(false),
            once: keys.get("once").and_then(|once| once.flag(problems)).unwrap_or(false),
            sandbox: keys.get("sandbox").and_then(|sandbox| sandbox.flag(problems)).unwrap_or(false),
            checkpoint: keys.get("checkpoint").and_then(|checkpoint| checkpoint.flag(problems)).unwrap_or(false),
            ..Step::default()
        };
        if step.once {
            keep_to_one_attempt(&mut step, keys, problems);
        }
        // Freezing one of its hosts would leave the others idle.
        if step.is_gang()
            && step.class.replace(Class::Regular) == Some(Class::Opportunistic)
            && let Some(class) = keys.own.iter().find(|entry| entry.key == "class")
        {
            problems
                .error(class.key_span.clone(), "a step with `hosts` cannot be opportunistic")
                .help("drop one of them");
        }
        for rule in keys.items("exclude") {
            step.exclude.extend(self.exclusion(&rule, &step.each, problems));
        }
        step.exclude.extend(
            keys.items("when").iter().filter_map(|when| self.condition(when, &step.each, problems)).collect::<Vec<_>>(),
        );
        self.sizes(&mut step, keys, problems);
        step.params =
            keys.get("params").map(|only| only.items().iter().filter_map(|item| self.param(item, problems)).collect());
        self.files(&mut step, &mut place, keys, problems);
        let run = keys.get("run").map_or(place.step.clone(), |run| run.key_span.clone());
        names::check_step(&step, self.fields.axes, self.params, &place, run, problems);
        (step, place)
    }

    fn each(&self, keys: &Keys, problems: &mut Problems) -> Vec<AxisId> {
        let mut each = Vec::new();
        for item in keys.items("each") {
            let Some(name) = item.text(problems) else { continue };
            match self.fields.axis(name, item.span(), problems) {
                Some(axis) if each.contains(&axis) => {
                    problems.error(item.span(), format!("`each` has `{name}` twice"));
                }
                Some(_) if each.len() == MAX_EACH => {
                    problems.error(item.span(), format!("`each` is over the limit of {MAX_EACH} axes"));
                    break;
                }
                axis => each.extend(axis),
            }
        }
        let each = Space::new(self.fields.axes, each);
        if let Some((sheet, entry)) = self.fields.crossed_groups(&each).zip(keys.get("each")) {
            let name = &self.fields.axes[sheet.index()].name;
            let help = format!("use `{name}`, or one axis with `of = \"{name}\"` and a `key` of several columns");
            problems
                .error(entry.span(), format!("`each` would combine groups of `{name}` that no row has together"))
                .help(help);
        }
        each.axes().to_vec()
    }

    /// The axis or column that a whole value names, which must be one of the step's own.
    fn own_field(&self, entry: &Entry, name: &str, each: &[AxisId], problems: &mut Problems) -> Option<Field> {
        let field = self.fields.field(name, each).filter(|field| each.contains(&field.axis));
        if field.is_none() && !self.fields.may_lack_columns() {
            let own = each.iter().map(|axis| &self.fields.axes[axis.index()]);
            let known = own.flat_map(|axis| axis.columns.iter().map(|(name, _)| name).chain([&axis.name]));
            let known = known.chain(self.params.iter().map(|(name, _)| name)).map(String::as_str);
            let message =
                format!("`{}` names `{name}`, which is no parameter, and no column of this step's `each`", entry.key);
            problems.error(entry.span(), message).suggest(name, known);
        }
        field
    }

    /// The tasks that a `when` leaves out.
    fn condition(&self, when: &Entry, each: &[AxisId], problems: &mut Problems) -> Option<Exclusion> {
        let Some(name) = braced_name(when) else {
            let text = when.text(problems)?;
            // What is left of a parameter is its value.
            let is_value = self.params.iter().any(|(_, value)| value == text) || when.value().is_bool();
            return if is_value {
                is_off(text).then(Exclusion::new)
            } else {
                when.expected(problems, "a parameter or a column in braces, such as \"{paired}\"")
            };
        };
        let field = self.own_field(when, name, each, problems)?;
        Some(vec![(field.axis, settled(self.fields.axes, field.axis, Among::Off { column: field.column }))])
    }

    fn sizes(&self, step: &mut Step, keys: &Keys, problems: &mut Problems) {
        let mut entries = Vec::new();
        for quantity in Quantity::ALL {
            if let Some(entry) = keys.get(quantity.key())
                && let Some(field) =
                    braced_name(entry).and_then(|name| self.own_field(entry, name, &step.each, problems))
            {
                step.sized_by.push((quantity, field));
                entries.push(entry);
            }
        }
        needs::check_sizes(step, self.fields.axes, &entries, problems);
    }

    fn service(&self, item: &Entry, problems: &mut Problems) -> Option<String> {
        let (name, known) = (item.text(problems)?, self.services.iter().copied());
        self.services.contains(&name).then(|| name.into()).or_else(|| {
            problems.error(item.span(), format!("there is no service `{name}`")).suggest(name, known).none()
        })
    }

    fn param(&self, item: &Entry, problems: &mut Problems) -> Option<u32> {
        let (name, known) = (item.text(problems)?, self.params.iter().map(|(name, _)| name.as_str()));
        let position = known.clone().position(|own| own == name).map(|position| position as u32);
        position.or_else(|| {
            problems.error(item.span(), format!("there is no parameter `{name}`")).suggest(name, known).none()
        })
    }

    fn step_id(&self, item: &Entry, step: &Entry, keys: &Keys, problems: &mut Problems) -> Option<StepId> {
        let name = item.text(problems)?;
        // Under `[defaults]`, "after this step" is meant for all the others.
        if name == step.key && keys.own.iter().all(|entry| entry.key != "after") {
            return None;
        }
        self.step_ids.get(name).copied().or_else(|| {
            let mut known: Vec<_> = self.step_ids.keys().copied().collect();
            known.sort_unstable();
            problems.error(item.span(), format!("there is no step `{name}`")).suggest(name, known).none()
        })
    }

    fn exclusion(&self, rule: &Entry, each: &[AxisId], problems: &mut Problems) -> Option<Exclusion> {
        if rule.value().as_table().is_none_or(|table| table.is_empty()) {
            return rule.expected(problems, "a list of tables, such as [{ size = \"large\", seed = [1, 2] }]");
        }
        let axes = self.fields.axes;
        let mut exclusion = Exclusion::new();
        for entry in rule.table(problems) {
            let Some(field) = self.fields.field(entry.key, each).filter(|field| each.contains(&field.axis)) else {
                if self.fields.may_lack_columns() {
                    return None;
                }
                let message = format!("`exclude` names `{}`, which is not in this step's `each`", entry.key);
                let known = each.iter().map(|axis| axes[axis.index()].name.as_str());
                return problems.error(entry.key_span.clone(), message).suggest(entry.key, known).none();
            };
            let among = match axes.grows(field.axis) {
                true => {
                    let texts = entry.items().iter().filter_map(|item| Some(item.text(problems)?.to_owned())).collect();
                    Among::Texts { column: field.column, texts, is_negated: false }
                }
                false => Among::Positions(self.positions(field, &entry, problems)),
            };
            exclusion.push((field.axis, among));
        }
        Some(exclusion)
    }

    /// Where on its axis a field has one of the entry's values.
    fn positions(&self, field: Field, entry: &Entry, problems: &mut Problems) -> Vec<u32> {
        let axes = self.fields.axes;
        let items = entry.items();
        let mut met: FxHashMap<_, _> = items.iter().filter_map(|item| Some((item.text(problems)?, false))).collect();
        let count = axes[field.axis.index()].values.count();
        let is_listed = |&position: &u32| met.get_mut(&*axes.cell(field, position)).map(|met| *met = true).is_some();
        let positions = (0..count).filter(is_listed).collect();
        for item in &items {
            if let Some(text) = item.text(problems).filter(|text| count > 0 && met.get(text) == Some(&false)) {
                problems.warn(item.span(), format!("`{}` is never `{text}`, so this excludes nothing", entry.key));
            }
        }
        positions
    }

    fn files(&self, step: &mut Step, place: &mut Place, keys: &Keys, problems: &mut Problems) {
        for key in ["in", "out"] {
            for entry in keys.table(key, problems) {
                names::check_variable(entry.key, entry.key_span.clone(), problems);
                let in_file = matches!(self.origin, Origin::File(_));
                let pattern = self.fields.pattern(&entry, &step.each, in_file, problems).unwrap_or_default();
                let name = entry.key.to_owned();
                if key == "in" {
                    let is_optional =
                        matches!(&step.program.run, Run::Script(text) if script::tests_for_empty(text, &name));
                    step.inputs.push(Input { name, pattern, source: Source::Host, is_optional });
                    place.inputs.push(entry.span());
                } else {
                    step.outputs.push(Output { name, pattern, keep: false });
                    place.outputs.push(entry.span());
                }
            }
        }
        for item in keys.items("optional") {
            let Some(name) = item.text(problems) else { continue };
            match step.inputs.iter_mut().find(|input| input.name == name) {
                Some(input) => input.is_optional = true,
                None if keys.own.iter().any(|entry| entry.key == "optional") => {
                    let known = step.inputs.iter().map(|input| input.name.as_str());
                    problems
                        .error(item.span(), format!("step `{}` has no input `{name}`", step.name))
                        .suggest(name, known);
                }
                None => {}
            }
        }
        let is_own = keys.own.iter().any(|entry| entry.key == "keep");
        for item in keys.items("keep") {
            if let Some(keep) = item.value().as_bool() {
                step.outputs.iter_mut().for_each(|output| output.keep = keep);
            } else if let Some(name) = item.text(problems) {
                match step.outputs.iter_mut().find(|output| output.name == name) {
                    Some(output) => output.keep = true,
                    None if is_own => {
                        let known = step.outputs.iter().map(|output| output.name.as_str());
                        problems
                            .error(item.span(), format!("step `{}` has no output `{name}`", step.name))
                            .suggest(name, known);
                    }
                    None => {}
                }
            }
        }
    }
}

/// The name in a value that is only `{name}`.
fn braced_name<'a>(entry: &Entry<'a>) -> Option<&'a str> {
    entry.value().as_str()?.trim().strip_prefix('{')?.strip_suffix('}').filter(|name| path::is_identifier(name))
}

/// The chosen values by their positions, if the axis's values are known.
pub(super) fn settled(axes: &Axes, axis: AxisId, among: Among) -> Among {
    let positions = 0..axes[axis.index()].values.count();
    if axes.grows(axis) {
        among
    } else {
        Among::Positions(positions.filter(|&it| axes.is_among(axis, it, &among)).collect())
    }
}

/// For a `once` step, drops the keys that would start a task again if they came from the defaults, and else refuses them.
fn keep_to_one_attempt(step: &mut Step, keys: &Keys, problems: &mut Problems) {
    let conflicts = [
        ("retries", std::mem::take(&mut step.retries) > 0, "have `retries`"),
        ("class", step.class.replace(Class::Regular) == Some(Class::Opportunistic), "be opportunistic"),
        ("mem", step.mem.drain(..step.mem.len().saturating_sub(1)).count() > 0, "have a list for `mem`"),
    ];
    for (key, _, what) in conflicts.into_iter().filter(|&(_, is_there, _)| is_there) {
        if let Some(entry) = keys.own.iter().find(|entry| entry.key == key) {
            problems
                .error(entry.key_span.clone(), format!("a step with `once` cannot {what}"))
                .help("drop one of them");
        }
    }
}

fn program(step: &Entry, keys: &Keys, problems: &mut Problems) -> Program {
    let texts = |entry: &Entry, problems: &mut Problems| -> Option<Vec<String>> {
        entry.items().iter().map(|item| item.text(problems).map(str::to_owned)).collect()
    };
    let run = match keys.get("run") {
        None if step.value().is_table() => {
            let problem = problems.error(step.key_span.clone(), format!("step `{}` has no `run`", step.key));
            problem.help("add a script, `run = \"...\"`, or a command, `run = [\"program\", \"argument\"]`").none()
        }
        None => None,
        Some(run) if run.value().is_array() => match texts(run, problems) {
            Some(argv) if argv.first().is_none_or(String::is_empty) => {
                run.expected(problems, "a command, and this one is empty")
            }
            argv => argv.map(Run::Argv),
        },
        Some(run) => run.text(problems).map(|script| Run::Script(script::tidy(script))),
    };
    let setup = keys.get("setup").and_then(|setup| texts(setup, problems)).map(|lines| script::tidy(&lines.join("\n")));
    let mut env = Vec::new();
    for (entry, value) in keys.pairs("env", problems) {
        if !path::is_identifier(entry.key) || entry.key.starts_with("APOLLO_") {
            names::check_variable(entry.key, entry.key_span.clone(), problems);
        }
        env.push((entry.key.to_owned(), value));
    }
    Program { run: run.unwrap_or_default(), setup, env, software: None }
}
