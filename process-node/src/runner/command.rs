//! Turns a task's program and variables into a command line. Values travel as environment variables, as whole
//! arguments or inside quotes, and are never pasted into a script.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use apollo_shared::model::named::{GPUS, NamedResource};
use apollo_shared::model::program::Run;
use apollo_shared::stored::record::HostProfile;
use apollo_shared::wire::peer::message::{Dispatch, Variable, Work};

use super::checkpoint;
use super::environment::{CHECKPOINT, DEVICE_ORDER, Environment, THREAD_COUNTS, USER_THREADS};
use super::options::Member;
use super::reaper::protocol::Launch;
use super::software::Installed;

/// Runs a script in an image that has no bash. Not every `sh` knows `pipefail`.
const PLAIN_SH: &str = r#"if (set -o pipefail) 2>/dev/null; then set -o pipefail; fi; script=$1; shift; . "$script""#;

pub(super) struct Command {
    pub launch: Launch,
    /// Scripts and lists to write before the launch, and to remove when the attempt ends.
    pub files: Vec<(PathBuf, Vec<u8>)>,
}

/// `granted` has the ids of the attempt's devices, and `dir` is where it runs. Its scripts are named `stem` plus an
/// extension. `own` is the environment that it starts from. The launch has yet to [enter](Installed::enter) its `software`.
pub(super) fn build(
    dispatch: &Dispatch,
    granted: &[NamedResource],
    host: &HostProfile,
    (dir, stem): (&Path, &Path),
    own: Environment,
    software: Option<&Installed>,
) -> Command {
    let (work, program) = (&dispatch.work, &dispatch.work.program);
    let threads = dispatch.need.cpus.0.div_ceil(1_000).to_string();
    let Environment { set: mut env, unset } = match software {
        Some(software) => software.environment(own, work.environment.is_some()),
        None => own,
    };
    let has_bash = software.is_none_or(|software| software.has_bash);
    let is_exported = |name: &str| work.environment.iter().flat_map(|all| all.iter()).any(|(other, _)| other == name);
    let is_users = |name: &str| is_exported(name) || program.env.iter().any(|(other, _)| other == name);
    let mut users = Vec::new();
    for name in THREAD_COUNTS {
        if is_users(name) { users.push(name) } else { env.push((name.into(), threads.as_str().into())) }
    }
    if !users.is_empty() {
        env.push((USER_THREADS.into(), users.join(",").into()));
    }
    env.extend([
        ("APOLLO_CPUS".into(), threads.into()),
        ("APOLLO_JOB".into(), dispatch.attempt.job.to_string().into()),
        ("APOLLO_TASK".into(), work.task.as_str().into()),
        ("APOLLO_ATTEMPT".into(), work.number.to_string().into()),
        ("APOLLO_HOST".into(), host.name.as_str().into()),
        ("PWD".into(), dir.into()),
    ]);
    if work.has_checkpoint {
        env.push((CHECKPOINT.into(), checkpoint::dir_of(stem).into()));
    }
    for NamedResource { name, ids, .. } in granted {
        let name = match name.as_str() {
            GPUS => "CUDA_VISIBLE_DEVICES".into(),
            _ => format!("APOLLO_RESOURCE_{}", name.to_uppercase()),
        };
        env.push((name, ids.join(",").into()));
    }
    env.extend(program.env.iter().map(|(name, value)| (name.clone(), value.into())));
    if granted.iter().any(|stock| stock.name == GPUS) {
        // CUDA numbers the cards in this order, so all tasks must share it. `nvidia-smi` numbers them by bus.
        env.push((DEVICE_ORDER.into(), std::env::var_os(DEVICE_ORDER).unwrap_or("PCI_BUS_ID".into())));
    }
    let member = Member::of(dispatch, &host.name);
    env.extend(member.iter().flat_map(Member::variables));

    let (mut files, mut values, mut prelude) = (Vec::new(), Vec::new(), prelude(work));
    for (name, variable) in &work.variables {
        match variable {
            Variable::One(value) => {
                env.extend((!Variable::is_derived(name)).then(|| (name.clone(), value.into())));
                values.push((name.clone(), vec![value.into()]));
            }
            Variable::List(paths) => {
                let file = stem.with_extension(format!("{}.list", files.len()));
                env.push((format!("{name}_list"), file.clone().into()));
                values.push((format!("{name}_list"), vec![file.clone().into()]));
                values.push((name.clone(), paths.iter().map(OsString::from).collect()));
                files.push((file, paths.iter().flat_map(|path| path.bytes().chain(*b"\n")).collect()));
            }
        }
    }

    let (script, prelude_file) = (stem.with_extension("sh"), stem.with_extension("setup.sh"));
    let strict = |options: &str| ["bash", options, "pipefail"].map(OsString::from).to_vec();
    let source = |options: &str, prelude: &mut Vec<u8>| {
        prelude.extend(format!("{options}set --\nsource").bytes());
        quote(script.as_os_str(), prelude);
    };
    // `is_bash` says that the interpreter is bash, which can read the prelude of arrays and `setup` itself.
    let (mut argv, is_bash) = match &program.run {
        Run::Argv(argv) => (argv.iter().flat_map(|argument| expand(argument, &values)).collect(), false),
        Run::Script(text) => {
            files.push((script.clone(), text.clone().into_bytes()));
            match interpreter(text) {
                None if !has_bash => (
                    ["sh", "-euc", PLAIN_SH, "sh"]
                        .map(OsString::from)
                        .into_iter()
                        .chain([script.clone().into()])
                        .collect(),
                    false,
                ),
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
    if !has_bash && let Some(setup) = &program.setup {
        argv.splice(..0, ["sh".into(), "-e".into(), prelude_file.clone().into()]);
        files.push((prelude_file, format!("{setup}\n\nexec \"$@\"").into_bytes()));
    } else if is_bash && prelude.is_empty() {
        argv.push(script.into());
    } else if is_bash {
        // With the script's path as `$0`, the script cannot tell that it was sourced.
        argv.extend(["-c".into(), r#"source "$1""#.into(), script.into(), prelude_file.clone().into()]);
        files.push((prelude_file, prelude));
    } else if program.setup.is_some() {
        prelude.extend(b"exec --");
        argv.iter().for_each(|argument| quote(argument, &mut prelude));
        argv = [strict("-eo"), vec![prelude_file.clone().into()]].concat();
        files.push((prelude_file, prelude));
    }
    argv.extend(work.launch.iter().flat_map(|options| &options.arguments).map(OsString::from));
    let mut launch = Launch {
        argv,
        env,
        unset,
        dir: dir.into(),
        timeout: work.timeout,
        lease_generation: work.is_exclusive.then_some(dispatch.info.lease_generation),
        class: dispatch.info.class,
        cpus: dispatch.need.cpus,
        mem_limit: work.mem_limit,
        streams: member.as_ref().and_then(|member| member.streams(dir)).map(Box::new),
        warning: work.launch.as_ref().and_then(|options| options.warning),
        grace: work.has_checkpoint.then_some(Work::SAVING_TIME),
        preemption_grace: work.has_checkpoint.then_some(Work::HURRIED_SAVING_TIME),
        umask: work.umask,
        has_stdin: work.has_stdin,
        rotates_logs: work.replica.is_some(),
        limits: Vec::new(),
        outputs: work.outputs.iter().map(|output| output.path.clone()).collect(),
    };
    if let Some(member) = &member {
        member.adjust(&mut launch, granted, &host.labels);
    }
    Command { launch, files }
}

/// What bash reads before a task's script: its lists as arrays, and its `setup`.
pub(super) fn prelude(work: &Work) -> Vec<u8> {
    let mut prelude = Vec::new();
    for (name, variable) in &work.variables {
        if let Variable::List(paths) = variable {
            prelude.extend(format!("{name}=(").bytes());
            paths.iter().for_each(|path| quote(path.as_ref(), &mut prelude));
            prelude.extend(b")\n");
        }
    }
    if let Some(setup) = &work.program.setup {
        prelude.extend(setup.bytes().chain(*b"\n\n"));
    }
    prelude
}

/// The arguments of a command that has no shell, for a user to read. The names of list files are left as they are.
pub fn arguments(argv: &[String], work: &Work) -> Vec<OsString> {
    let values = Vec::from_iter(work.variables.iter().map(|(name, variable)| match variable {
        Variable::One(value) => (name.clone(), vec![value.into()]),
        Variable::List(paths) => (name.clone(), paths.iter().map(OsString::from).collect()),
    }));
    argv.iter().flat_map(|argument| expand(argument, &values)).collect()
}

/// Appends a space, and then `text` quoted as one bash word.
pub(super) fn quote(text: &OsStr, script: &mut Vec<u8>) {
    script.extend(b" '");
    for &byte in text.as_bytes() {
        if byte == b'\'' { script.extend(br"'\''") } else { script.push(byte) }
    }
    script.push(b'\'');
}

/// The program of a `#!` line and, as the kernel has it, at most one argument. Plain words after `env -S` are split
/// here, so that the caller can see a bash among them.
fn interpreter(script: &str) -> Option<Vec<OsString>> {
    let line = script.trim_start().strip_prefix("#!")?.lines().next()?.trim();
    let Some((program, argument)) = line.split_once([' ', '\t']) else { return Some(vec![line.into()]) };
    let is_plain = !argument.contains(['"', '\'', '$', '\\']);
    if program.ends_with("/env") && argument.trim().starts_with("-S ") && is_plain {
        return Some([program].into_iter().chain(argument.split_whitespace().skip(1)).map(OsString::from).collect());
    }
    Some(vec![program.into(), argument.trim().into()])
}

/// Replaces each declared `{name}`, without expanding the result again. An argument that names a list is repeated for
/// each of its paths, and several lists are taken in step.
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
