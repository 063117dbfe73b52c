//! Compiles a Slurm batch script and the options of `sbatch` to a job of one step, which runs in place. The fuzzer
//! builds this module by itself, so it imports nothing else of this crate.

mod binding;
mod environment;
pub mod options;
mod settings;
mod step;
#[cfg(test)]
mod tests;
pub mod values;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::values::Wanted;
use apollo_shared::codec::{MAX_PAYLOAD, encoded_size};
use apollo_shared::model::ids::{AxisId, JobId};
use apollo_shared::model::program::{Program, Run};
use apollo_shared::model::resources::{Bytes, MilliCpus};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::launch::{Annotations, LaunchOptions, PARTITION, Streams, WarningSignal, slurm_names};
use apollo_shared::stored::spec::{Axis, JobSpec, Step};
use apollo_shared::stored::spec::{Conditions, Hold, Whole, labels};

use self::options::{Given, Key, Tool};
pub use self::settings::Settings;
pub use self::step::{Input, JobStep};
pub use self::values::{AwaitedMember, LIMITS};

/// The partition that has every host.
pub const WHOLE_CLUSTER: &str = "apollo";
const MOST_DIRECTIVES: usize = 1_000;
const LONGEST_DIRECTIVE: usize = 64 << 10;
const LONGEST_NAME: usize = 200;
/// A warning signal that would be due as the job starts comes this long after, since a script needs time to set its trap.
const EARLIEST_WARNING: Micros = Micros::from_secs(30);

/// Who submits, and from where.
#[derive(Default)]
pub struct Submitter {
    pub user: String,
    pub uid: u32,
    pub gid: u32,
    pub host: String,
    pub dir: String,
    pub environment: Vec<(String, OsString)>,
    pub umask: Option<u32>,
    /// The soft values of the submitter's resource [`LIMITS`].
    pub limits: Vec<(u32, u64)>,
}

#[derive(Clone)]
pub struct Script {
    /// The job's name, unless an option gives another.
    pub name: String,
    pub text: String,
    pub arguments: Vec<String>,
}

impl Script {
    /// The script that `--wrap` stands for, if the options have it.
    pub fn wrapped(options: &[Given]) -> Option<Self> {
        let command = &options.iter().rfind(|given| given.key == Key::Wrap)?.value;
        Some(Self { name: "wrap".into(), text: format!("#!/bin/sh\n{command}\n"), arguments: Vec::new() })
    }
}

/// The options in a script's `#SBATCH` lines, which end at its first command.
fn directives(script: &str) -> Result<Vec<Given>, String> {
    let is_comment = |line: &str| line.trim_start().is_empty() || line.trim_start().starts_with('#');
    let head = (1..).zip(script.lines()).take_while(|(_, line)| is_comment(line));
    let mut found = Vec::new();
    let lines = head.filter_map(|(number, line)| Some((number, line.strip_prefix("#SBATCH")?)));
    for (count, (number, line)) in lines.enumerate() {
        let place = format!("line {number} of the script");
        if count == MOST_DIRECTIVES || line.len() > LONGEST_DIRECTIVE || found.len() > LONGEST_DIRECTIVE {
            return Err(format!("{place} is over the limit of {MOST_DIRECTIVES} #SBATCH lines of 64 KiB"));
        }
        let words =
            shlex::split(without_comment(line)).ok_or_else(|| format!("{place} has a quote that is never closed"))?;
        let (options, rest) = options::parse(Tool::Sbatch, words, Some(&place))?;
        if let Some(word) = rest.first() {
            return Err(format!("{place}: `{}` is not an option; put a value with spaces in quotes", word.display()));
        }
        if let Some(wrap) = options.iter().find(|given| given.key == Key::Wrap) {
            return Err(wrap.refuse("it is for the command line"));
        }
        found.extend(options);
    }
    Ok(found)
}

/// Cuts the comment off a directive. Unlike a shell, Slurm takes a `#` in the middle of a word for the start of one too.
fn without_comment(line: &str) -> &str {
    let (mut quote, mut chars) = (None, line.char_indices());
    while let Some((at, c)) = chars.next() {
        match (quote, c) {
            (None, '#') => return &line[..at],
            (None | Some('"'), '\\') => _ = chars.next(),
            (None, '"' | '\'') => quote = Some(c),
            (Some(open), _) if c == open => quote = None,
            _ => {}
        }
    }
    line
}

impl Settings {
    /// Reads the options from the script, the environment and the command line. Each wins over those before it.
    pub fn gather(script: &Script, submitter: &Submitter, command_line: &[Given]) -> Result<Self, String> {
        let mut options = directives(&script.text)?;
        options.extend(options::of_variables(Tool::Sbatch, &submitter.environment)?);
        Self::of(options.iter().chain(command_line))
    }

    /// The members that the job runs after, and that are named by their index. Each needs [`Self::await_member`].
    pub fn awaited_members(&self) -> Vec<AwaitedMember> {
        self.after.by_index.clone()
    }

    pub fn await_member(&mut self, member: AwaitedMember, number: JobId) -> Result<(), String> {
        self.after.add(member.kind, number)
    }

    /// The jobs and members that the job runs after.
    pub fn after(&self) -> Vec<JobId> {
        self.after.jobs(|_| true)
    }

    /// Whether the job's spec depends on the hosts' labels or sizes.
    pub fn needs_hosts(&self) -> bool {
        !self.partitions.is_empty() || self.gpu_kind.is_some() || !self.other_sizes().is_empty()
    }

    /// Makes the job's spec. `values_of` gives the values that hosts have for a label.
    pub fn compile(
        &self,
        script: Script,
        submitter: &Submitter,
        values_of: impl Fn(&str) -> Vec<String>,
    ) -> Result<JobSpec, String> {
        if script.text.trim().is_empty() {
            return Err("the batch script is empty".into());
        }
        let name: String = self.name.as_ref().unwrap_or(&script.name).chars().take(LONGEST_NAME).collect();
        let dir: PathBuf = Path::new(&submitter.dir).join(self.dir.as_deref().unwrap_or("")).components().collect();
        let dir = dir.to_string_lossy().into_owned();
        let nodes = self.nodes();
        if nodes > Step::MOST_HOSTS {
            return Err(format!("the job needs {nodes} hosts, and the limit is {}", Step::MOST_HOSTS));
        }
        if self.nodes.is_some_and(|(_, most)| most < nodes) {
            return Err(format!(
                "--nodes allows fewer than the {nodes} hosts that --nodelist or --ntasks-per-node needs"
            ));
        }
        if !self.hosts.is_empty() && self.hosts.len() != nodes as usize {
            return Err(format!(
                "--nodelist must name all of the job's {nodes} hosts, and it names {}",
                self.hosts.len()
            ));
        }
        let cpus = self
            .tasks()
            .div_ceil(nodes)
            .checked_mul(self.cpus_per_task.unwrap_or(1))
            .filter(|&cpus| cpus <= values::MOST_CPUS);
        let cpus =
            cpus.ok_or_else(|| format!("--ntasks × --cpus-per-task is over the limit of {}", values::MOST_CPUS))?;
        let gpus = self.gpus();
        if self.cpus_per_gpu.is_some() && (gpus == 0 || self.cpus_per_task.is_some()) {
            return Err("--cpus-per-gpu goes with a number of GPUs, and not with --cpus-per-task".into());
        }
        let for_gpus = self.cpus_per_gpu.unwrap_or(0).saturating_mul(gpus).min(values::MOST_CPUS);
        let cpus = cpus.max(for_gpus).max(self.least_cpus);
        let mem = self.mem.map(|(size, per)| Bytes(size.0.saturating_mul(per.count(cpus, gpus))));
        let mem = mem.filter(|&mem| mem > Bytes::ZERO);
        let takes_all_mem = self.mem.is_some_and(|(size, _)| size == Bytes::ZERO);

        let mut step = Step {
            name: "batch".into(),
            each: Vec::from_iter(self.array.is_some().then_some(AxisId(0))),
            cpus: MilliCpus::whole(cpus),
            mem: Vec::from_iter(mem),
            gpus: apollo_shared::model::named::Units::whole(gpus),
            resources: self.resources.clone(),
            // No host has all of its memory to spare for an opportunistic task.
            class: (self.is_once || nodes > 1 || takes_all_mem || self.is_exclusive).then_some(Class::Regular),
            hosts: if nodes > 1 { nodes } else { 0 },
            timeout: self.time,
            max_parallel: self.array.as_ref().and_then(|array| array.most_at_once),
            once: self.is_once,
            takes_all: Whole { cpus: self.is_exclusive, mem: takes_all_mem },
            ..Step::default()
        };
        let is_anywhere = self.partitions.iter().any(|name| name == WHOLE_CLUSTER);
        let partitions =
            offered(PARTITION, if is_anywhere { &[] } else { &self.partitions }, "--partition", &values_of)?;
        let gpu_kinds = offered("gpu", self.gpu_kind.as_slice(), "--gres", &values_of)?;
        for (key, values) in [(PARTITION, &partitions), ("gpu", &gpu_kinds)] {
            if !values.is_empty() {
                step.on.insert(key.into(), values.join("|"));
            }
        }
        fn words(list: &[String]) -> Vec<&str> {
            list.iter().map(String::as_str).collect()
        }
        if let Some(host) = self.hosts.iter().find(|host| self.excluded.contains(host)) {
            return Err(format!("--nodelist names {host}, and --exclude does too"));
        }
        let others = (!self.excluded.is_empty()).then(|| labels::condition(&words(&self.excluded), true));
        let named = (!self.hosts.is_empty()).then(|| labels::condition(&words(&self.hosts), false));
        step.on.extend(named.or(others).map(|hosts| ("name".into(), hosts)));
        step.on.extend(self.features.iter().map(|any| labels::featuring(&words(any))));

        let annotations = Annotations {
            user: submitter.user.clone(),
            partition: match partitions.is_empty() {
                true => self.partitions.first().filter(|_| !is_anywhere).cloned().unwrap_or(WHOLE_CLUSTER.into()),
                false => partitions.join(","),
            },
            dir: dir.clone(),
            is_array: self.array.is_some(),
            hosts: nodes,
            cpus: step.cpus,
            mem: mem.or(takes_all_mem.then_some(Bytes::ZERO)),
            time_limit: self.time,
            members: None,
        };
        let environment = environment::exported(&self.export, submitter);
        let env = environment::of_job(self, submitter, &name, &annotations);
        // A script with no `#!` line gets one. Apollo would otherwise add `-euo pipefail`, which Slurm's scripts do not
        // expect.
        let text = if script.text.trim_start().starts_with("#!") {
            script.text
        } else {
            format!("#!/usr/bin/env bash\n{}", script.text)
        };
        step.program = Arc::new(Program { software: None, run: Run::Script(text), setup: None, env });

        let usual = if annotations.is_array { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        let output = self.output.clone().unwrap_or(usual.into());
        let streams = Streams { input: self.input.clone(), output, error: self.error.clone(), appends: self.appends };
        let warning = self.warning.zip(self.time).map(|(warning, time)| match warning.lead < time {
            true => warning,
            false => WarningSignal { lead: time - EARLIEST_WARNING, ..warning },
        });
        let is_propagated =
            |(limit, _): &(u32, u64)| self.propagated.as_ref().is_none_or(|chosen| chosen.contains(limit));
        let limits = submitter.limits.iter().copied().filter(is_propagated).collect();
        let (arguments, umask, ranks) = (script.arguments, submitter.umask, self.tasks());
        let launch = LaunchOptions {
            annotations,
            name: name.clone(),
            arguments,
            streams,
            warning,
            umask,
            limits,
            ranks,
            is_attached: false,
        };
        let axis = |values| Axis { name: slurm_names::INDEX.into(), values, ..Axis::default() };
        let spec = JobSpec {
            priority: self.priority,
            dir: dir.into(),
            axes: self.array.iter().map(|array| axis(array.indices.clone())).collect(),
            steps: vec![step],
            environment: Some(environment),
            after_any: self.after.jobs(|kind| kind != Wanted::Success),
            conditions: Conditions {
                failure: self.after.jobs(|kind| kind == Wanted::Failure),
                start: self.after.jobs(|kind| kind == Wanted::Start),
                ..self.after.conditions.clone()
            },
            hold: Hold { is_on: self.is_held, ..Hold::default() },
            launch: Some(Arc::new(launch)),
            name,
            ..JobSpec::default()
        };
        match encoded_size(&spec) {
            size if size > MAX_PAYLOAD => Err(format!("the job is over the limit of {} MiB", MAX_PAYLOAD >> 20)),
            _ => Ok(spec),
        }
    }
}

/// Those of `wanted` that some host has as its label `key`. Where no host has that label at all, hosts do not differ in it.
fn offered(
    key: &str,
    wanted: &[String],
    option: &str,
    values_of: impl Fn(&str) -> Vec<String>,
) -> Result<Vec<String>, String> {
    let present = if wanted.is_empty() { Vec::new() } else { values_of(key) };
    let found = Vec::from_iter(wanted.iter().filter(|value| present.contains(value)).cloned());
    if found.is_empty() && !present.is_empty() {
        let (wanted, present) = (wanted.join(","), present.join(", "));
        return Err(format!("{option}: no host has the label {key}={wanted}; they have {present}"));
    }
    Ok(found)
}
