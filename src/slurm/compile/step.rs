//! What the options and variables of `srun` ask of a job step.

use std::ffi::OsString;

use apollo_shared::model::time::Micros;

use super::binding::Binding;
use super::options::{self, Given, Key, Tool};
use super::{Settings, environment, values};

/// Where the tasks' standard input comes from.
#[derive(Debug, PartialEq)]
pub enum Input {
    /// Each task reads all of the stdin of `srun`.
    All,
    None,
    /// Only the task with this rank reads the stdin of `srun`.
    Task(u32),
    /// Each task reads all of this file.
    File(String),
}

#[derive(Debug)]
pub struct JobStep {
    pub tasks: u32,
    /// On how many of the job's hosts.
    pub nodes: u32,
    /// Its ranks go round the hosts, and do not fill one after another.
    pub is_cyclic: bool,
    /// With a number, the step has that many for each task and not the whole job's.
    pub cpus_per_task: Option<u32>,
    /// `--exact`: the step waits until no other exact step has its CPUs.
    pub is_exact: bool,
    /// `--overlap`: the step waits for nothing, and keeps no other step from its CPUs or devices.
    pub overlaps: bool,
    /// How many GPUs the step has to itself: on each host, and for each task. With neither, it has all of the job's,
    /// shared with any other step.
    gpus: [Option<u32>; 2],
    pub binding: Binding,
    /// How many it wants of each named resource.
    pub resources: Vec<(String, u32)>,
    pub time: Option<Micros>,
    /// The hosts that it must have, and must not.
    pub hosts: Vec<String>,
    pub excluded: Vec<String>,
    pub dir: Option<String>,
    pub input: Input,
    /// The patterns of the files to write in place of the streams of `srun`. With only an output, errors go there too.
    pub output: Option<String>,
    pub error: Option<String>,
    pub appends: bool,
    /// Each line starts with its task's rank.
    pub has_labels: bool,
    /// Its first task gets a terminal.
    pub has_terminal: bool,
    /// All that its tasks get from the environment of `srun` and from `--export`. `None` leaves it as it is.
    pub environment: Option<Vec<(String, OsString)>>,
    pub kills_on_bad_exit: bool,
    /// Its tasks are the ranks of one MPI program, if they use MPI.
    pub serves_pmi: bool,
}

impl JobStep {
    /// Reads the step from the options of `srun` and from its environment, `variables`. The job has so many hosts.
    pub fn new(command_line: &[Given], variables: &[(String, OsString)], job_nodes: u32) -> Result<Self, String> {
        let all = [options::of_variables(Tool::Srun, variables)?, command_line.to_vec()].concat();
        let last = |key| all.iter().rfind(|given| given.key == key);
        let settings = Settings::of(all.iter())?;
        let variable = |name: &str| variables.iter().find(|(other, _)| other == name)?.1.to_str();
        let number = |name| values::count(variable(name)?).ok();

        let nodes = settings.given_nodes().unwrap_or(job_nodes.saturating_sub(settings.excluded.len() as u32).max(1));
        if nodes > job_nodes {
            return Err(format!("the step asks for {nodes} hosts, and the job has {job_nodes}"));
        }
        let tasks = settings.given_tasks(nodes).or(number("SLURM_NTASKS")).or(number("SLURM_NPROCS")).unwrap_or(nodes);
        let nodes = nodes.min(tasks);
        let is_cyclic = match settings.distribution.as_deref().filter(|_| nodes > 1) {
            None | Some("block" | "*") => false,
            Some("cyclic") => true,
            Some(other) => {
                return Err(format!("--distribution: `{other}` cannot be honoured: there are block and cyclic"));
            }
        };
        let is_exact = last(Key::Exact).is_some();
        let cpus_per_task = settings.cpus_per_task.or(is_exact.then(|| number("SLURM_CPUS_PER_TASK").unwrap_or(1)));

        let has_none = last(Key::Gres).is_some_and(|gres| gres.value.eq_ignore_ascii_case("none"));
        let total = settings.gpus_per_node(nodes).or(has_none.then_some(0));
        // The job's share for each task does not hold for a step that asks for another number in all.
        let inherited = variable("SLURM_GPUS_PER_TASK").and_then(|text| Some(values::devices(text).ok()?.1));
        let inherited =
            inherited.filter(|each| total.is_none_or(|total| each.saturating_mul(tasks.div_ceil(nodes)) == total));
        let per_task = settings.gpus_per_task.or(inherited).filter(|&each| each > 0);
        let binding = match &settings.gpu_bind {
            Some(text) => text.parse()?,
            None => per_task.map_or(Binding::All, Binding::PerTask),
        };

        let input = match last(Key::Input).map(|given| (given, given.value.as_str())) {
            _ if last(Key::Pty).is_some() => Input::Task(0),
            None | Some((_, "all")) => Input::All,
            Some((_, "none")) => Input::None,
            Some((given, text)) if text.contains('%') => {
                return Err(given.refuse("a pattern cannot be honoured; use the shell"));
            }
            Some((given, text)) => match text.parse() {
                Ok(rank) if rank < tasks => Input::Task(rank),
                Ok(rank) => return Err(given.refuse(&format!("the step has no task {rank}"))),
                Err(_) => Input::File(text.into()),
            },
        };
        let mut streams = [Key::Output, Key::Error].into_iter().filter_map(last);
        if let Some(given) = streams.find(|given| given.value.parse::<u32>().is_ok()) {
            return Err(given.refuse("the output of only one task cannot be honoured; name a file with %t"));
        }
        let serves_pmi = match last(Key::Mpi).map(|given| (given, given.value.as_str())) {
            None | Some((_, "pmi2")) => tasks > 1,
            Some((_, "none")) => false,
            Some((given, kind)) => {
                return Err(
                    given.refuse(&format!("`{kind}` cannot be honoured: there are pmi2 and none; or use mpirun"))
                );
            }
        };
        Ok(Self {
            tasks,
            nodes,
            is_cyclic,
            cpus_per_task,
            is_exact,
            overlaps: last(Key::Overlap).is_some(),
            gpus: [total, per_task],
            binding,
            resources: settings.resources.iter().map(|(name, amount)| (name.clone(), amount.as_f64() as u32)).collect(),
            time: settings.time,
            hosts: settings.hosts,
            excluded: settings.excluded,
            has_terminal: last(Key::Pty).is_some(),
            dir: settings.dir,
            input,
            output: settings.output.filter(|pattern| pattern != "all"),
            error: settings.error.filter(|pattern| pattern != "all"),
            appends: settings.appends,
            has_labels: last(Key::Label).is_some(),
            environment: last(Key::Export).map(|_| environment::of_step(&settings.export, variables)),
            kills_on_bad_exit: last(Key::KillOnBadExit).is_some_and(|given| given.value != "0"),
            serves_pmi,
        })
    }

    /// How many GPUs the step has to itself on a host with so many of its tasks.
    pub fn gpus(&self, tasks: u32) -> Option<u32> {
        self.gpus[0].max(self.gpus[1].map(|each| each.saturating_mul(tasks)))
    }
}
