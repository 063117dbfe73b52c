//! Every option of `sbatch` and `srun`, and whether it is honoured, ignored or refused. They are read as by `getopt_long`.

use std::ffi::OsString;

use lexopt::{Arg, Parser};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Array,
    Chdir,
    CpusPerTask,
    Dependency,
    Error,
    Export,
    Gpus,
    GpusPerTask,
    Gres,
    Help,
    Input,
    JobName,
    Mem,
    MemPerCpu,
    MemPerGpu,
    Nice,
    NoRequeue,
    NodeList,
    Nodes,
    Ntasks,
    NtasksPerNode,
    OpenMode,
    Output,
    Parsable,
    Partition,
    Quiet,
    Requeue,
    Signal,
    TestOnly,
    Time,
    Version,
    Wait,
    Wrap,
}

#[derive(Clone, Copy)]
enum Treatment {
    Honoured(Key),
    Ignored,
    Refused(&'static str),
}

use Treatment::{Honoured, Ignored, Refused};

const ONE_HOST: Treatment = Refused("a job runs on one host");
const NO_SUCH: Treatment = Refused("Apollo has nothing like it");
const BY_LABEL: Treatment =
    Refused("label the hosts with `apollo up --label partition=NAME`, and ask with --partition");

/// Names, each with its letter after a `/`. A last `=` says that it takes a value, and `?` that it may.
const OPTIONS: &[(&str, Treatment)] = &[
    ("array/a=", Honoured(Key::Array)),
    ("chdir/D= workdir=", Honoured(Key::Chdir)),
    ("cpus-per-task/c=", Honoured(Key::CpusPerTask)),
    ("dependency/d=", Honoured(Key::Dependency)),
    ("error/e=", Honoured(Key::Error)),
    ("export=", Honoured(Key::Export)),
    ("gpus/G= gpus-per-node=", Honoured(Key::Gpus)),
    ("gpus-per-task=", Honoured(Key::GpusPerTask)),
    ("gres=", Honoured(Key::Gres)),
    ("help/h usage", Honoured(Key::Help)),
    ("input/i=", Honoured(Key::Input)),
    ("job-name/J=", Honoured(Key::JobName)),
    ("mem=", Honoured(Key::Mem)),
    ("mem-per-cpu=", Honoured(Key::MemPerCpu)),
    ("mem-per-gpu=", Honoured(Key::MemPerGpu)),
    ("nice?", Honoured(Key::Nice)),
    ("no-requeue", Honoured(Key::NoRequeue)),
    ("nodelist/w=", Honoured(Key::NodeList)),
    ("nodes/N=", Honoured(Key::Nodes)),
    ("ntasks/n=", Honoured(Key::Ntasks)),
    ("ntasks-per-node= tasks-per-node=", Honoured(Key::NtasksPerNode)),
    ("open-mode=", Honoured(Key::OpenMode)),
    ("output/o=", Honoured(Key::Output)),
    ("parsable", Honoured(Key::Parsable)),
    ("partition/p=", Honoured(Key::Partition)),
    ("quiet/Q", Honoured(Key::Quiet)),
    ("requeue", Honoured(Key::Requeue)),
    ("signal=", Honoured(Key::Signal)),
    ("test-only", Honoured(Key::TestOnly)),
    ("time/t=", Honoured(Key::Time)),
    ("version/V", Honoured(Key::Version)),
    ("wait/W", Honoured(Key::Wait)),
    ("wrap=", Honoured(Key::Wrap)),
    // Accounting and mail.
    ("account/A= qos/q= wckey= comment= mail-type= mail-user= acctg-freq= profile= mcs-label=", Ignored),
    // Which cores a job gets, and hints on where to put it.
    (
        "hint= threads-per-core= ntasks-per-core= ntasks-per-socket= cores-per-socket= sockets-per-node= distribution/m= \
         cpu-bind= cpu_bind= mem-bind= gpu-bind= gres-flags= cpu-freq= gpu-freq= switches= contiguous prefer= tmp= \
         time-min= use-min-nodes oversubscribe/s",
        Ignored,
    ),
    // What holds anyway.
    (
        "get-user-env? propagate? kill-on-invalid-dep= no-kill/k? wait-all-nodes= ignore-pbs verbose/v unbuffered/u exact overlap",
        Ignored,
    ),
    ("exclusive?", Refused("ask for all of a host's CPUs with --cpus-per-task")),
    ("constraint/C= exclude/x= reservation= nodefile/F=", BY_LABEL),
    ("begin/b= deadline= hold/H", Refused("a job starts as soon as it can; submit it later, or use --dependency")),
    ("clusters/M= cluster-constraint=", Refused("set APOLLO_CLUSTER")),
    ("licenses/L=", Refused("offer them with `apollo up --resource NAME=N`, and ask with --gres=NAME:N")),
    ("cpus-per-gpu= mincpus= ntasks-per-gpu= overcommit/O", Refused("ask with --cpus-per-task")),
    ("priority=", Refused("use --nice")),
    ("mpi= spread-job network=", ONE_HOST),
    ("uid= gid=", Refused("tasks run as the user of their host's daemon")),
    (
        "container= container-id= bb= bbf= core-spec/S= thread-spec= reboot export-file= extra-node-info/B= x11? pty? label/l",
        NO_SUCH,
    ),
];

/// One that is honoured, as it was given.
#[derive(Clone, Debug)]
pub struct Given {
    pub key: Key,
    /// Empty if it has none.
    pub value: String,
    /// Its name, after where it stands.
    shown: String,
}

impl Given {
    pub fn refuse(&self, reason: &str) -> String {
        format!("{}: {reason}", self.shown)
    }
}

#[derive(Clone, Copy)]
struct Known {
    name: &'static str,
    letter: Option<char>,
    value: Option<char>,
    treatment: Treatment,
}

fn known() -> impl Iterator<Item = Known> {
    OPTIONS.iter().flat_map(|&(names, treatment)| {
        names.split_ascii_whitespace().map(move |written| {
            let bare = written.trim_end_matches(['=', '?']);
            let (name, letter) = bare.split_once('/').unwrap_or((bare, ""));
            Known { name, letter: letter.chars().next(), value: written[bare.len()..].chars().next(), treatment }
        })
    })
}

/// A name may be cut short for as long as only one option starts so.
fn by_name(typed: &str) -> Result<Known, String> {
    let all: Vec<_> = known().filter(|option| option.name.starts_with(typed)).collect();
    match (all.iter().find(|option| option.name == typed), &all[..]) {
        (Some(option), _) | (None, [option]) => Ok(*option),
        (None, []) => {
            let start: String = typed.chars().take(100).collect();
            let likeness = |option: &Known| strsim::jaro_winkler(&start, option.name);
            let closest =
                known().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|best| likeness(best) > 0.85);
            Err(format!(
                "there is no option --{start}{}",
                closest.map_or(String::new(), |best| format!("; did you mean --{}?", best.name))
            ))
        }
        (None, several) => {
            let names: Vec<_> = several.iter().map(|option| option.name).collect();
            Err(format!("--{typed} could be any of --{}", names.join(", --")))
        }
    }
}

/// Reads up to the first word that is no option, and gives that and the rest as they are.
pub fn parse(
    words: impl IntoIterator<Item = impl Into<OsString>>,
    place: Option<&str>,
) -> Result<(Vec<Given>, Vec<OsString>), String> {
    let at = |text: String| place.map_or(text.clone(), |place| format!("{place}: {text}"));
    let (mut parser, mut options) = (Parser::from_args(words), Vec::new());
    while let Some(word) = parser.next().map_err(|error| at(error.to_string()))? {
        let option = match word {
            Arg::Long(name) => by_name(name).map_err(at)?,
            Arg::Short(letter) => known()
                .find(|option| option.letter == Some(letter))
                .ok_or_else(|| at(format!("there is no option -{letter}")))?,
            Arg::Value(first) => {
                let rest = parser.raw_args().map_err(|error| at(error.to_string()))?;
                return Ok((options, [first].into_iter().chain(rest).collect()));
            }
        };
        let shown = at(format!("--{}", option.name));
        let value = match option.value {
            Some('=') => parser.value().map_err(|_| format!("{shown} needs a value"))?,
            Some(_) => parser.optional_value().unwrap_or_default(),
            None => OsString::new(),
        };
        let value = value.into_string().map_err(|_| format!("{shown}: its value is not UTF-8"))?;
        match option.treatment {
            Honoured(key) => options.push(Given { key, value, shown }),
            Ignored => {}
            Refused(advice) => return Err(format!("{shown} cannot be honoured: {advice}")),
        }
    }
    Ok((options, Vec::new()))
}

/// For `--help`: the options that are honoured, ignored and refused.
pub fn lists() -> [String; 3] {
    [0, 1, 2].map(|list| {
        let is_in =
            |option: &Known| matches!((list, option.treatment), (0, Honoured(_)) | (1, Ignored) | (2, Refused(_)));
        let show = |option: Known| {
            format!("{}--{}", option.letter.map_or(String::new(), |letter| format!("-{letter}|")), option.name)
        };
        known().filter(is_in).map(show).collect::<Vec<_>>().join(" ")
    })
}
