//! Every option of `sbatch` and `srun`, and whether it is honoured, ignored or refused. They are read as by `getopt_long`.

use std::ffi::OsString;

use Treatment::{Honoured, Ignored, Refused};
use lexopt::{Arg, Parser};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Array,
    Begin,
    Chdir,
    Constraint,
    CpusPerGpu,
    CpusPerTask,
    Dependency,
    Distribution,
    Error,
    Exact,
    Exclude,
    Exclusive,
    Export,
    GpuBind,
    Gpus,
    GpusPerNode,
    GpusPerTask,
    Gres,
    Help,
    Hold,
    Input,
    JobName,
    KillOnBadExit,
    Label,
    Mem,
    MemPerCpu,
    MemPerGpu,
    MinCpus,
    Mpi,
    Nice,
    NoRequeue,
    NodeList,
    Nodes,
    Ntasks,
    NtasksPerNode,
    OpenMode,
    Output,
    Overlap,
    Parsable,
    Partition,
    Propagate,
    Pty,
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

const NO_SUCH: Treatment = Refused("Apollo has nothing like it");
const BY_LABEL: Treatment =
    Refused("label the hosts with `apollo up --label partition=NAME`, and ask with --partition");

/// Options by name, each with its short letter after a `/`. A last `=` says that it takes a value, and `?` that it may.
const OPTIONS: &[(&str, Treatment)] = &[
    ("array/a=", Honoured(Key::Array)),
    ("begin/b=", Honoured(Key::Begin)),
    ("distribution/m=", Honoured(Key::Distribution)),
    ("constraint/C=", Honoured(Key::Constraint)),
    ("cpus-per-gpu=", Honoured(Key::CpusPerGpu)),
    ("exclude/x=", Honoured(Key::Exclude)),
    ("exclusive?", Honoured(Key::Exclusive)),
    ("hold/H", Honoured(Key::Hold)),
    ("mincpus=", Honoured(Key::MinCpus)),
    ("chdir/D= workdir=", Honoured(Key::Chdir)),
    ("cpus-per-task/c=", Honoured(Key::CpusPerTask)),
    ("dependency/d=", Honoured(Key::Dependency)),
    ("error/e=", Honoured(Key::Error)),
    ("export=", Honoured(Key::Export)),
    ("gpu-bind=", Honoured(Key::GpuBind)),
    ("gpus/G=", Honoured(Key::Gpus)),
    ("gpus-per-node=", Honoured(Key::GpusPerNode)),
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
    ("propagate?", Honoured(Key::Propagate)),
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
        "hint= threads-per-core= ntasks-per-core= ntasks-per-socket= cores-per-socket= sockets-per-node= \
         cpu-bind= cpu_bind= mem-bind= gres-flags= cpu-freq= gpu-freq= switches= spread-job contiguous prefer= tmp= \
         time-min= use-min-nodes delay-boot= power= oversubscribe/s",
        Ignored,
    ),
    // Options that ask for what Apollo does anyway.
    (
        "get-user-env? kill-on-invalid-dep= no-kill/k? wait-all-nodes= ignore-pbs verbose/v unbuffered/u exact overlap",
        Ignored,
    ),
    ("reservation= nodefile/F= batch=", BY_LABEL),
    ("deadline=", Refused("use --time")),
    ("clusters/M= cluster-constraint=", Refused("set APOLLO_CLUSTER")),
    ("licenses/L=", Refused("offer them with `apollo up --resource NAME=N`, and ask with --gres=NAME:N")),
    ("ntasks-per-gpu= overcommit/O", Refused("ask with --cpus-per-task")),
    ("gpus-per-socket= tres-per-task= tres-bind=", Refused("ask with --gpus-per-task and --cpus-per-task")),
    ("priority=", Refused("use --nice")),
    ("mpi=", Refused("give it to srun")),
    ("uid= gid=", Refused("tasks run as the user of their host's daemon")),
    (
        "container= container-id= runtime= bb= bbf= core-spec/S= thread-spec= reboot export-file= extra-node-info/B= x11? pty? \
         network= segment=",
        NO_SUCH,
    ),
];

/// Where `srun` differs from `sbatch`.
const SRUN_OPTIONS: &[(&str, Treatment)] = &[
    ("kill-on-bad-exit/K?", Honoured(Key::KillOnBadExit)),
    ("label/l", Honoured(Key::Label)),
    ("mpi=", Honoured(Key::Mpi)),
    ("pty", Honoured(Key::Pty)),
    ("whole preserve-env/E", Ignored),
    ("array/a= wrap= test-only", Refused("give it to sbatch")),
    ("wait/W=", Refused("use --kill-on-bad-exit or --time")),
    ("immediate/I?", NO_SUCH),
    ("relative/r=", Refused("name the hosts with --nodelist")),
    ("prolog= epilog= task-prolog= task-epilog= multi-prog", Refused("start a script that does so")),
];

/// Where `salloc` does.
const SALLOC_OPTIONS: &[(&str, Treatment)] = &[
    ("bell no-bell kill-command/K?", Ignored),
    ("array/a= wrap= test-only input/i= output/o= error/e= open-mode= wait/W no-shell", Refused("use sbatch")),
    ("immediate/I?", NO_SUCH),
];

/// Where `srun` within a job differs from one outside.
const STEP_OPTIONS: &[(&str, Treatment)] = &[
    ("exact exclusive?", Honoured(Key::Exact)),
    ("overlap", Honoured(Key::Overlap)),
    // A step has these from its job.
    (
        "job-name/J= mem= mem-per-cpu= mem-per-gpu= nice? no-requeue requeue constraint/C= mincpus= parsable partition/p= propagate? \
         quiet/Q signal=",
        Ignored,
    ),
    ("begin/b= cpus-per-gpu= dependency/d= hold/H", Refused("give it to sbatch")),
];

/// The variables that stand for options of `sbatch`. They win over the script, and lose to the command line.
pub(super) const SBATCH_VARIABLES: &str = "SBATCH_ARRAY_INX=array SBATCH_BATCH=batch SBATCH_CLUSTERS=clusters SLURM_CLUSTERS=clusters \
    SBATCH_CONSTRAINT=constraint SBATCH_CONTAINER=container SBATCH_CONTAINER_ID=container-id SBATCH_CORE_SPEC=core-spec \
    SBATCH_CPUS_PER_GPU=cpus-per-gpu SBATCH_ERROR=error SBATCH_EXCLUSIVE=exclusive SBATCH_EXPORT=export \
    SBATCH_GPU_BIND=gpu-bind SBATCH_GPUS=gpus SBATCH_GPUS_PER_NODE=gpus-per-node SBATCH_GPUS_PER_TASK=gpus-per-task \
    SBATCH_GRES=gres SBATCH_INPUT=input SBATCH_JOB_NAME=job-name SBATCH_MEM_PER_CPU=mem-per-cpu \
    SBATCH_MEM_PER_GPU=mem-per-gpu SBATCH_MEM_PER_NODE=mem SBATCH_NETWORK=network SBATCH_NO_REQUEUE=no-requeue \
    SBATCH_OPEN_MODE=open-mode SBATCH_OUTPUT=output SBATCH_OVERCOMMIT=overcommit SBATCH_PARTITION=partition \
    SBATCH_REQUEUE=requeue SBATCH_RESERVATION=reservation SBATCH_RUNTIME=runtime SBATCH_SEGMENT_SIZE=segment \
    SBATCH_SIGNAL=signal SBATCH_THREAD_SPEC=thread-spec SBATCH_TIMELIMIT=time \
    SBATCH_TRES_BIND=tres-bind SBATCH_TRES_PER_TASK=tres-per-task SBATCH_WAIT=wait";
/// The variables that stand for options of `srun`, except those by which a job tells its steps how many tasks and GPUs
/// it has.
pub(super) const SRUN_VARIABLES: &str = "SRUN_CONTAINER=container SRUN_CPUS_PER_TASK=cpus-per-task SLURM_DISTRIBUTION=distribution SLURM_EPILOG=epilog \
    SLURM_EXACT=exact SLURM_EXCLUSIVE=exclusive SLURM_EXPORT_ENV=export SRUN_EXPORT_ENV=export SLURM_GPU_BIND=gpu-bind \
    SLURM_GRES=gres SLURM_STEP_GRES=gres SLURM_KILL_BAD_EXIT=kill-on-bad-exit SLURM_LABELIO=label SLURM_MPI_TYPE=mpi \
    SLURM_OPEN_MODE=open-mode SLURM_OVERLAP=overlap SLURM_PROLOG=prolog SLURM_REMOTE_CWD=chdir SLURM_WORKING_DIR=chdir SLURM_STDERRMODE=error \
    SLURM_STDINMODE=input SLURM_STDOUTMODE=output SLURM_TASK_EPILOG=task-epilog SLURM_TASK_PROLOG=task-prolog \
    SLURM_TIMELIMIT=time SLURM_WAIT=wait";

const SALLOC_VARIABLES: &str = "SALLOC_CONSTRAINT=constraint SALLOC_EXCLUSIVE=exclusive SALLOC_GPUS=gpus \
    SALLOC_GPUS_PER_NODE=gpus-per-node SALLOC_GPUS_PER_TASK=gpus-per-task SALLOC_GRES=gres SALLOC_MEM_PER_CPU=mem-per-cpu \
    SALLOC_MEM_PER_NODE=mem SALLOC_PARTITION=partition SALLOC_RESERVATION=reservation SALLOC_TIMELIMIT=time";
/// Those that choose the job of an `srun` outside any. Its step reads the others.
const ALONE_VARIABLES: &str = "SLURM_CONSTRAINT=constraint SLURM_GPUS=gpus SLURM_GRES=gres SLURM_MEM_PER_CPU=mem-per-cpu \
    SLURM_MEM_PER_NODE=mem SLURM_NNODES=nodes SLURM_NTASKS=ntasks SLURM_NTASKS_PER_NODE=ntasks-per-node \
    SLURM_PARTITION=partition SLURM_RESERVATION=reservation SLURM_TIMELIMIT=time SRUN_CPUS_PER_TASK=cpus-per-task";

/// The command whose options are being read.
#[derive(Clone, Copy, PartialEq)]
pub enum Tool {
    Sbatch,
    Salloc,
    /// Within a job, and outside any.
    Srun,
    SrunAlone,
}

/// An option that is honoured, as it was given.
#[derive(Clone, Debug)]
pub struct Given {
    pub key: Key,
    /// Empty if the option has no value.
    pub value: String,
    /// How messages name the option, such as "line 3 of the script: --time".
    shown: String,
}

impl Given {
    /// The option as one word, if it was given on a command line.
    pub fn word(&self) -> String {
        if self.value.is_empty() { self.shown.clone() } else { format!("{}={}", self.shown, self.value) }
    }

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

fn known(tool: Tool) -> Vec<Known> {
    let own: &[_] = match tool {
        Tool::Sbatch => &[],
        Tool::Salloc => &[SALLOC_OPTIONS],
        Tool::Srun => &[STEP_OPTIONS, SRUN_OPTIONS],
        Tool::SrunAlone => &[SRUN_OPTIONS],
    };
    let mut all: Vec<Known> = Vec::new();
    for option in own.iter().copied().chain([OPTIONS]).flat_map(listed) {
        all.extend(all.iter().all(|earlier| earlier.name != option.name).then_some(option));
    }
    all
}

fn listed(table: &'static [(&'static str, Treatment)]) -> impl Iterator<Item = Known> {
    table.iter().flat_map(|&(names, treatment)| {
        names.split_ascii_whitespace().map(move |written| {
            let bare = written.trim_end_matches(['=', '?']);
            let (name, letter) = bare.split_once('/').unwrap_or((bare, ""));
            Known { name, letter: letter.chars().next(), value: written[bare.len()..].chars().next(), treatment }
        })
    })
}

/// Finds an option by name. The name may be cut short for as long as only one option starts with it.
fn by_name(known: &[Known], typed: &str) -> Result<Known, String> {
    let all: Vec<_> = known.iter().copied().filter(|option| option.name.starts_with(typed)).collect();
    match (all.iter().find(|option| option.name == typed), &all[..]) {
        (Some(option), _) | (None, [option]) => Ok(*option),
        (None, []) => {
            let start: String = typed.chars().take(100).collect();
            let likeness = |option: &Known| strsim::jaro_winkler(&start, option.name);
            let closest =
                known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|best| likeness(best) > 0.85);
            let tip = closest.map_or(String::new(), |best| format!("; did you mean --{}?", best.name));
            Err(format!("there is no option --{start}{tip}"))
        }
        (None, several) => {
            let names: Vec<_> = several.iter().map(|option| option.name).collect();
            Err(format!("--{typed} could be any of --{}", names.join(", --")))
        }
    }
}

/// Reads up to the first word that is no option, and gives that and the rest as they are.
pub fn parse(
    tool: Tool,
    words: impl IntoIterator<Item = impl Into<OsString>>,
    place: Option<&str>,
) -> Result<(Vec<Given>, Vec<OsString>), String> {
    let at = |text: String| place.map_or(text.clone(), |place| format!("{place}: {text}"));
    let (mut parser, mut options, known) = (Parser::from_args(words), Vec::new(), known(tool));
    while let Some(word) = parser.next().map_err(|error| at(error.to_string()))? {
        let option = match word {
            Arg::Long(name) => by_name(&known, name).map_err(at)?,
            Arg::Short(letter) => *known
                .iter()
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

/// The options that variables in the environment stand for. Those of options that are ignored anyway are not read.
pub fn of_variables(tool: Tool, environment: &[(String, OsString)]) -> Result<Vec<Given>, String> {
    let (mut options, table) = (
        Vec::new(),
        match tool {
            Tool::Sbatch => SBATCH_VARIABLES,
            Tool::Srun => SRUN_VARIABLES,
            Tool::Salloc => SALLOC_VARIABLES,
            Tool::SrunAlone => ALONE_VARIABLES,
        },
    );
    for (variable, name) in table.split_ascii_whitespace().filter_map(|pair| pair.split_once('=')) {
        let Some((_, value)) = environment.iter().find(|(other, _)| other == variable) else { continue };
        let (mut word, text) = (OsString::from(format!("--{name}")), value.to_string_lossy());
        let is_on = text.is_empty() || text.eq_ignore_ascii_case("yes") || text.parse::<i64>().is_ok_and(|n| n != 0);
        match by_name(&known(tool), name)?.value {
            None | Some('?') if is_on => {}
            Some(_) if !text.is_empty() => word.extend(["=".as_ref(), value.as_os_str()]),
            _ => continue,
        }
        let is_off = ["exclusive", "wait"].contains(&name) && ["0", "no"].contains(&&*text);
        if !is_off {
            options.extend(parse(tool, [word], Some(variable))?.0);
        }
    }
    Ok(options)
}

/// For `--help`: the options that are honoured, ignored and refused.
pub fn lists(tool: Tool) -> [String; 3] {
    [0, 1, 2].map(|list| {
        let is_in =
            |option: &Known| matches!((list, option.treatment), (0, Honoured(_)) | (1, Ignored) | (2, Refused(_)));
        let show = |option: Known| {
            format!("{}--{}", option.letter.map_or(String::new(), |letter| format!("-{letter}|")), option.name)
        };
        known(tool).into_iter().filter(is_in).map(show).collect::<Vec<_>>().join(" ")
    })
}
