//! Compiles what `run`, `submit` and `plan` were given. Flags are written out as a job file, so that both go through
//! the same checks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

use anyhow::{Result, bail};
use apollo_job_manager::compile::jobfile::{self, MAX_LIST_FILE, Origin, Selection, Settings};
use apollo_job_manager::compile::text;
use apollo_job_manager::plan::Plan;
use apollo_process_node::runner::software::Build;
use apollo_shared::stored::spec::Recipe;
use toml::{Table, Value};

use crate::client::submit::amend;
use crate::client::submit::one_step::{one_step, table};
use crate::commands::args::{JobArgs, StepArgs, pair};
use crate::output::{self, usage};
use crate::slurm::exported_environment;

const STDIN: &str = "@-";

/// Compiles the job, and prints any warnings. With `follows_jobs`, a missing input is allowed, since an earlier job may
/// write it. `None` if standard input was to give the values and had none, which is no work and no mistake.
pub fn compile(args: &JobArgs, follows_jobs: bool) -> Result<Option<Plan>> {
    let values = read_values(&args.step).map_err(usage)?;
    if args.step.each.iter().any(|(name, from)| from == STDIN && values.get(name).is_some_and(Vec::is_empty)) {
        output::note("Standard input has no values, so there is nothing to run.");
        return Ok(None);
    }
    if !args.force.is_empty() && !args.resume {
        output::note("Without --resume every step runs, so --force changes nothing.");
    }
    let paired = args.step.each.iter().filter(|_| args.step.link).map(|(name, _)| name.clone()).collect();
    let selection = Selection { until: args.until.clone(), only: args.only.clone(), force: args.force.clone() };
    let settings = Settings { follows_jobs, values, paired, set: args.set.clone(), selection };
    let has_extension = |file: &Path, wanted: &str| file.extension().is_some_and(|extension| extension == wanted);
    let compiled = match &args.file {
        Some(file) if !file.exists() && !has_extension(file, "toml") => {
            let file = file.display();
            bail!(usage(format!("there is no job file {file}; to run a command, write `apollo run -- {file}`")));
        }
        Some(file) if ["sh", "sbatch", "slurm"].into_iter().any(|wanted| has_extension(file, wanted)) => {
            let path = Path::new(".").join(file);
            bail!(usage(format!(
                "{} is a script, and no job file; write `apollo run -- {}`, or for #SBATCH lines see `apollo shims`",
                file.display(),
                path.display()
            )));
        }
        Some(file) => jobfile::load_with(file, settings)?,
        None => {
            let text = as_job_file(args).map_err(usage)?.to_string();
            jobfile::compile_with(&text, Path::new("."), Origin::Flags, settings)?
        }
    };
    if !compiled.warnings.is_empty() {
        output::note(&compiled.warnings);
    }
    let recipe = recipe_for_a_job_file(args)?;
    let overrides = [args.name.is_some(), args.group.is_some(), args.priority.is_some(), args.max_failures.is_some()];
    if !overrides.contains(&true) && recipe.is_none() && !args.resume && !args.export_env {
        return Ok(Some(compiled.plan));
    }
    amend(&compiled.plan, |spec| {
        spec.name = args.name.as_ref().map_or(spec.name.clone(), |name| name.chars().take(200).collect());
        spec.group = args.group.as_deref().map(Into::into).or(spec.group.take());
        spec.priority = args.priority.unwrap_or(spec.priority);
        spec.max_failures = args.max_failures.or(spec.max_failures);
        spec.resumes = args.resume;
        for step in spec.steps.iter_mut().filter(|step| step.builtin.is_none()) {
            step.recipe = step.recipe.take().or(recipe.clone());
        }
        spec.environment = args.export_env.then(exported_environment);
    })
    .map(Some)
}

/// What a command prints and returns if [`compile`] has found no work.
pub fn no_work(json: bool) -> Result<()> {
    if json { output::print_json(&()) } else { Ok(()) }
}

/// Reads the values of the axes that come from standard input, and with `--null` or `--link` those that come from lists.
fn read_values(flags: &StepArgs) -> Result<BTreeMap<String, Vec<String>>, String> {
    if flags.each.iter().filter(|(_, from)| from == STDIN).count() > 1 {
        return Err("only one --each can read standard input".into());
    }
    let mut all = BTreeMap::new();
    for (name, from) in &flags.each {
        let values = match from.strip_prefix('@') {
            Some("-") => {
                if std::io::stdin().is_terminal() {
                    output::note(format_args!(
                        "Type the values of `{}`, one a line, and then Ctrl-D.",
                        output::safe(name)
                    ));
                }
                read_list(Ok(std::io::stdin().lock()), "standard input", flags)?
            }
            Some(file) if (flags.null || flags.link) && !is_sheet(file) => {
                read_list(File::open(file), &format!("the list {file}"), flags)?
            }
            None if flags.link && (from.starts_with(',') || from.contains(",,")) => {
                return Err(format!("--link cannot pair the empty value in `{from}`"));
            }
            _ => continue,
        };
        all.insert(name.clone(), values);
    }
    if flags.null && all.is_empty() {
        return Err("--null is for --each NAME=@- or NAME=@LIST".into());
    }
    Ok(all)
}

/// Leaves out blank values. Where that would shift the pairs of `--link`, it refuses them.
fn read_list(source: io::Result<impl Read>, name: &str, flags: &StepArgs) -> Result<Vec<String>, String> {
    let mut values = match flags.null {
        true => text::read_separated(source, MAX_LIST_FILE, name)?,
        false => text::read(source, MAX_LIST_FILE, name)?.lines().map(str::to_owned).collect(),
    };
    let is_blank = |value: &String| if flags.null { value.is_empty() } else { value.trim().is_empty() };
    let end = values.iter().rposition(|value| !is_blank(value)).unwrap_or(0);
    if let Some(blank) = values[..end].iter().position(is_blank).filter(|_| flags.link) {
        return Err(format!(
            "value {} of {name} is blank, and --link cannot tell if it has a partner; fill it in or take it out",
            blank + 1
        ));
    }
    values.retain(|value| !is_blank(value));
    Ok(values)
}

fn is_sheet(file: &str) -> bool {
    [".csv", ".tsv"].iter().any(|end| file.to_lowercase().ends_with(end))
}

/// A table from each key to the list of all its values.
fn grouped(pairs: Vec<(String, String)>) -> Table {
    let values_of =
        |key: &String| Vec::from_iter(pairs.iter().filter(|pair| pair.0 == *key).map(|pair| pair.1.as_str()));
    table(pairs.iter().map(|(key, _)| (key, values_of(key))))
}

pub fn conditions(on: &[(String, String)]) -> Result<Table, String> {
    let mut all = Table::new();
    for (key, values) in grouped(on.into()) {
        let (label, condition) = match key.strip_suffix('!') {
            Some(label) => (label, table([("not", values)]).into()),
            None => (&*key, values),
        };
        if all.insert(label.into(), condition).is_some() {
            return Err(format!("--on has both `{label}=` and `{label}!=`; name only the values that will do"));
        }
    }
    Ok(all)
}

pub fn sizes(text: &str) -> Value {
    if text.contains(',') { text.split(',').collect::<Vec<_>>().into() } else { text.into() }
}

fn software_keys(args: &JobArgs) -> Table {
    let image = args.image.clone().map(Value::from);
    let keys = [("image", image), ("python", packages(&args.python)), ("conda", packages(&args.conda))];
    keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

/// The software that the flags name. Its paths are absolute, since a job file's own start in the folder of that file.
fn recipe_for_a_job_file(args: &JobArgs) -> Result<Option<Box<Recipe>>> {
    let mut step = software_keys(args);
    if args.file.is_none() || step.is_empty() {
        return Ok(None);
    }
    step.insert("run".into(), "true".into());
    let (job, here) = (one_step("", Table::new(), step).to_string(), std::env::current_dir()?);
    let compiled = jobfile::compile(&job, &here, Origin::Flags)?;
    let Some(mut recipe) = compiled.plan.spec().steps[0].recipe.clone() else { return Ok(None) };
    let absolute = |path: &str| here.join(path).display().to_string();
    recipe.file = recipe.file.as_deref().map(absolute);
    if let Some((transport, path)) =
        args.image.as_ref().filter(|it| Build::is_on_disk(it)).and_then(|it| it.split_once(':'))
    {
        recipe.items = vec![format!("{transport}:{}", absolute(path))];
    }
    Ok(Some(recipe))
}

/// One file, or else a list of packages.
fn packages(given: &[String]) -> Option<Value> {
    match given {
        [] => None,
        [file] if [".txt", ".in", ".toml", ".yml", ".yaml"].iter().any(|end| file.ends_with(end)) => {
            Some(file.clone().into())
        }
        all => Some(all.to_vec().into()),
    }
}

fn as_job_file(args: &JobArgs) -> Result<Table, String> {
    let flags = &args.step;
    let mut axes = Table::new();
    for (name, values) in &flags.each {
        if let Some((from, to)) =
            values.split_once("..").filter(|ends| [ends.0, ends.1].iter().all(|end| end.parse::<u64>().is_ok()))
        {
            return Err(format!("--each: write the range as {name}={from}-{to}, or the one value as {name}={values},"));
        }
        if axes.insert(name.clone(), axis(values)).is_some() {
            return Err(format!("--each has `{name}` twice"));
        }
    }
    let exclude =
        flags.exclude.iter().map(|rule| rule.split(',').map(pair).collect::<Result<Vec<_>, _>>().map(grouped));
    let numbered =
        |prefix: &str, paths: &[String]| table((1..).map(|number| format!("{prefix}{number}")).zip(paths.to_vec()));
    let mut step = table([
        ("run", args.script.clone().map_or_else(|| Value::from(args.argv.clone()), Value::from)),
        ("each", axes.keys().cloned().collect::<Vec<_>>().into()),
        ("exclude", exclude.collect::<Result<Vec<_>, _>>()?.into()),
        ("in", numbered("in", &flags.input).into()),
        ("out", numbered("out", &flags.output).into()),
        ("when", flags.when.clone().into()),
        ("optional", flags.optional.clone().into()),
        ("once", flags.once.into()),
        ("checkpoint", flags.checkpoint.into()),
        ("sandbox", flags.sandbox.into()),
        ("on", conditions(&flags.on)?.into()),
        ("resources", table(flags.resource.clone()).into()),
        ("env", table(flags.env.clone()).into()),
    ]);
    let optional = [
        ("cpus", flags.cpus.clone().map(Value::from)),
        ("mem", flags.mem.as_deref().map(sizes)),
        ("gpus", flags.gpus.clone().map(Value::from)),
        ("class", flags.class.clone().map(Value::from)),
        ("estimate", flags.estimate.clone().map(Value::from)),
        ("timeout", flags.timeout.clone().map(Value::from)),
        ("setup", flags.setup.clone().map(Value::from)),
        ("hosts", flags.hosts.map(Value::from)),
        ("retries", flags.retries.map(Value::from)),
        ("max_parallel", flags.max_parallel.map(Value::from)),
    ];
    step.extend(optional.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))));
    step.extend(software_keys(args));

    let line = args.script.clone().unwrap_or_else(|| args.argv.join(" "));
    Ok(one_step(&line, axes, step))
}

/// Whether `text` is a year with a month, a week, a day or the next year, such as `2024-01`, `2024-001` or `2023-24`.
/// As a range it would run backwards.
fn is_date(text: &str) -> bool {
    text.split_once('-').is_some_and(|(year, rest)| {
        year.len() == 4 && ("1800".."2200").contains(&year) && (1..=3).contains(&rest.len()) && !rest.contains(':')
    })
}

fn axis(values: &str) -> Value {
    let is_range_piece = |piece: &str| {
        piece.starts_with(|c: char| c.is_ascii_digit())
            && piece.matches('-').count() <= 1
            && piece.chars().all(|c| c.is_ascii_digit() || "-:".contains(c))
    };
    let (kind, text) = match values.strip_prefix('@') {
        Some(file) if is_sheet(file) => ("csv", file),
        Some(file) => ("lines", file),
        None if values.split(',').all(is_range_piece)
            && values.split(',').any(|piece| piece.contains('-') && !is_date(piece)) =>
        {
            ("range", values)
        }
        None if values.contains(['*', '?', '[', '{']) => ("glob", values),
        None => return values.split(',').filter(|value| !value.is_empty()).collect::<Vec<_>>().into(),
    };
    table([(kind, text)]).into()
}
