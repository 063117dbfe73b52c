//! Turns a task's program and variables into a command line. Values travel as environment variables, as whole
//! arguments or inside quotes, and are never pasted into a script.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use apollo_shared::message::{Dispatch, Variable};
use apollo_shared::named::{GPUS, Stock};
use apollo_shared::spec::Run;
use apollo_shared::spec::is_exportable;

use super::slurm::Member;
use crate::reaper::Launch;

/// Numerical libraries start a thread for each core of the machine unless one of these tells them otherwise.
pub const THREAD_COUNTS: [&str; 6] = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "JULIA_NUM_THREADS",
];

/// How an environment differs from the daemon's.
#[derive(Clone, Default)]
pub struct Environment {
    pub set: Vec<(String, OsString)>,
    pub unset: Vec<OsString>,
}

/// Secrets and settings of the daemon that tasks must not inherit.
pub const WITHHELD: [&str; 2] = ["APOLLO_TOKEN", "APOLLO_LOG"];

impl Environment {
    /// That which has these variables, and of the daemon's only those that are not exportable.
    pub fn of(variables: impl IntoIterator<Item = (String, OsString)>) -> Self {
        let mut set: HashMap<_, _> =
            variables.into_iter().filter(|(name, _)| !WITHHELD.contains(&name.as_str())).collect();
        let mut unset = Vec::new();
        for (name, value) in std::env::vars_os() {
            let text = name.to_string_lossy();
            match set.get(&*text) {
                Some(wanted) if *wanted == value => _ = set.remove(&*text),
                Some(_) => {}
                // Such as its home, for a task that submits others.
                None if !is_exportable(&text) => {}
                None => unset.push(name),
            }
        }
        Self { set: set.into_iter().collect(), unset }
    }
}

pub struct Command {
    pub launch: Launch,
    /// To write before the launch, and to remove after it.
    pub files: Vec<(PathBuf, Vec<u8>)>,
}

/// `granted` has the ids of its devices. `dir` is where it runs. Its files are named `stem` with an extension. `own` is its submitter's environment.
pub fn build(dispatch: &Dispatch, granted: &[Stock], host: &str, dir: &Path, stem: &Path, own: Environment) -> Command {
    let (work, program) = (&dispatch.work, &dispatch.work.program);
    let threads = dispatch.need.cpus.0.div_ceil(1_000).to_string();
    let Environment { set: mut env, unset } = own;
    let is_exported = |name: &str| work.environment.iter().flat_map(|all| all.iter()).any(|(other, _)| other == name);
    env.extend(
        THREAD_COUNTS.iter().filter(|name| !is_exported(name)).map(|&name| (name.into(), threads.as_str().into())),
    );
    env.extend([
        ("APOLLO_CPUS".into(), threads.into()),
        ("APOLLO_JOB".into(), dispatch.attempt.job.to_string().into()),
        ("APOLLO_TASK".into(), work.task.as_str().into()),
        ("APOLLO_ATTEMPT".into(), work.number.to_string().into()),
        ("APOLLO_HOST".into(), host.into()),
        ("PWD".into(), dir.into()),
    ]);
    for Stock { name, ids, .. } in granted {
        let name = if name == GPUS {
            "CUDA_VISIBLE_DEVICES".into()
        } else {
            format!("APOLLO_RESOURCE_{}", name.to_uppercase())
        };
        env.push((name, ids.join(",").into()));
    }
    env.extend(program.env.iter().map(|(name, value)| (name.clone(), value.into())));
    let member = Member::of(dispatch, host);
    env.extend(member.iter().flat_map(Member::variables));

    let (mut files, mut values, mut prelude) = (Vec::new(), Vec::new(), Vec::new());
    for (name, variable) in &work.variables {
        match variable {
            Variable::One(value) => {
                env.push((name.clone(), value.into()));
                values.push((name.clone(), vec![value.into()]));
            }
            Variable::List(paths) => {
                let file = stem.with_extension(format!("{}.list", files.len()));
                env.push((format!("{name}_list"), file.clone().into()));
                values.push((format!("{name}_list"), vec![file.clone().into()]));
                values.push((name.clone(), paths.iter().map(OsString::from).collect()));
                files.push((file, paths.iter().flat_map(|path| path.bytes().chain(*b"\n")).collect()));
                prelude.extend(format!("{name}=(").bytes());
                paths.iter().for_each(|path| quote(path.as_ref(), &mut prelude));
                prelude.extend(b")\n");
            }
        }
    }
    if let Some(setup) = &program.setup {
        prelude.extend(setup.bytes().chain(*b"\n\n"));
    }

    let (script, prelude_file) = (stem.with_extension("sh"), stem.with_extension("setup.sh"));
    let strict = |options: &str| ["bash", options, "pipefail"].map(OsString::from).to_vec();
    let source = |options: &str, prelude: &mut Vec<u8>| {
        prelude.extend(format!("{options}set --\nsource").bytes());
        quote(script.as_os_str(), prelude);
    };
    // The command, and whether it is a bash that can read the prelude itself.
    let (mut argv, is_bash) = match &program.run {
        Run::Argv(argv) => (argv.iter().flat_map(|argument| expand(argument, &values)).collect(), false),
        Run::Script(text) => {
            files.push((script.clone(), text.clone().into_bytes()));
            match interpreter(text) {
                None if prelude.is_empty() => (strict("-euo"), true),
                None => {
                    source("set -u\n", &mut prelude);
                    (strict("-eo"), true)
                }
                Some(argv) if argv.iter().any(|word| Path::new(word).ends_with("bash")) => {
                    if !prelude.is_empty() {
                        source("", &mut prelude);
                    }
                    (argv, true)
                }
                Some(argv) => ([argv, vec![script.clone().into()]].concat(), false),
            }
        }
    };
    if is_bash && prelude.is_empty() {
        argv.push(script.into());
    } else if is_bash {
        // With the script as `$0`, it cannot tell that it was sourced.
        argv.extend(["-c".into(), r#"source "$1""#.into(), script.into(), prelude_file.clone().into()]);
        files.push((prelude_file, prelude));
    } else if program.setup.is_some() {
        prelude.extend(b"exec --");
        argv.iter().for_each(|argument| quote(argument, &mut prelude));
        argv = [strict("-eo"), vec![prelude_file.clone().into()]].concat();
        files.push((prelude_file, prelude));
    }
    argv.extend(work.slurm.iter().flat_map(|slurm| &slurm.arguments).map(OsString::from));
    Command {
        launch: Launch {
            argv,
            env,
            unset,
            dir: dir.into(),
            timeout: work.timeout,
            tenure: work.is_exclusive.then_some(dispatch.terms.tenure),
            class: dispatch.terms.class,
            cpus: dispatch.need.cpus,
            mem_limit: work.mem_limit,
            streams: member.map(|member| Box::new(member.streams(dir))),
            warning: work.slurm.as_ref().and_then(|slurm| slurm.warning),
        },
        files,
    }
}

/// Appends a space and `text` as one word of bash.
fn quote(text: &OsStr, script: &mut Vec<u8>) {
    script.extend(b" '");
    for &byte in text.as_bytes() {
        if byte == b'\'' { script.extend(br"'\''") } else { script.push(byte) }
    }
    script.push(b'\'');
}

/// The program of a `#!` line and, as the kernel would have it, at most one argument. Plain words after
/// `env -S` are split here, so that a bash among them is seen.
fn interpreter(script: &str) -> Option<Vec<OsString>> {
    let line = script.trim_start().strip_prefix("#!")?.lines().next()?.trim();
    Some(match line.split_once([' ', '\t']) {
        Some((program, argument))
            if program.ends_with("/env")
                && argument.trim().starts_with("-S ")
                && !argument.contains(['"', '\'', '$', '\\']) =>
        {
            [program].into_iter().chain(argument.split_whitespace().skip(1)).map(OsString::from).collect()
        }
        Some((program, argument)) => vec![program.into(), argument.trim().into()],
        None => vec![line.into()],
    })
}

/// Replaces each declared `{name}`, once. An argument that names a list is repeated for each of its paths; with
/// several lists, they are taken in step.
fn expand(argument: &str, values: &[(String, Vec<OsString>)]) -> Vec<OsString> {
    let mut pieces: Vec<(&str, &[OsString])> = Vec::new();
    let (mut taken, mut searched) = (0, 0);
    while let Some(open) = argument[searched..].find('{').map(|open| searched + open) {
        searched = open + 1;
        let is_here = |name: &str| argument[searched..].strip_prefix(name).is_some_and(|rest| rest.starts_with('}'));
        if let Some((name, value)) = values.iter().find(|(name, _)| is_here(name)) {
            pieces.push((&argument[taken..open], value));
            searched += name.len() + 1;
            taken = searched;
        }
    }
    let copies = pieces.iter().map(|(_, value)| value.len()).filter(|&length| length != 1).min().unwrap_or(1);
    let copy = |index: usize| {
        let mut expanded = OsString::new();
        for (before, value) in &pieces {
            expanded.extend([before.as_ref(), value[index.min(value.len() - 1)].as_os_str()]);
        }
        expanded.push(&argument[taken..]);
        expanded
    };
    (0..copies).map(copy).collect()
}
