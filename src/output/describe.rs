//! The words in which several commands describe an attempt, a job or a limit.

use super::clock::now;
use apollo_shared::model::program::Run;
use apollo_shared::model::resources::Resources;
use apollo_shared::model::time::Micros;
use apollo_shared::model::timeline::FOREVER;
use apollo_shared::stored::record::{Ending, JobRecord, JobState, TaskCounts, Usage};
use apollo_shared::stored::spec::Step;

use super::clock::elapsed;
use super::{count, safe};

const CLOSED_PIPE: i32 = 128 + libc::SIGPIPE;

/// The exit status that a shell would give for this ending, if the command itself brought it about.
pub fn exit_code(ending: &Ending) -> Option<i32> {
    match ending {
        Ending::Exited(code) | Ending::Unstartable { code, .. } => Some(*code),
        Ending::Signalled(signal) => Some(signal.saturating_add(128)),
        Ending::BadOutputs(_) => Some(0),
        Ending::OutOfMemory(_) | Ending::TooManyProcesses(_) => Some(128 + libc::SIGKILL),
        Ending::Preempted
        | Ending::TimedOut
        | Ending::Broken(_)
        | Ending::Lost
        | Ending::Evicted
        | Ending::Requeued
        | Ending::Vanished
        | Ending::Cancelled
        | Ending::Superseded => None,
    }
}

pub fn cause(ending: &Ending, usage: Usage, step: &Step) -> String {
    match ending {
        Ending::Exited(CLOSED_PIPE) if matches!(step.program.run, Run::Script(_)) => format!(
            "exit status {CLOSED_PIPE} (SIGPIPE): a command was still writing when its reader, such as `head`, closed the \
             pipe, and under pipefail that fails the script; write `{{ command || true; }} | head`, or `set +o pipefail`"
        ),
        Ending::Exited(code @ 126) => format!("exit status {code} (a command could not be run)"),
        Ending::Exited(code @ 127) => format!("exit status {code} (a command was not found)"),
        Ending::Exited(code) => match code.checked_sub(128).and_then(signal_name) {
            Some(name) => format!("exit status {code} (a command was killed by {name})"),
            None => format!("exit status {code}"),
        },
        Ending::Signalled(signal) => {
            signal_name(*signal).map_or(format!("killed by signal {signal}"), |name| format!("killed by {name}"))
        }
        Ending::TimedOut => format!("stopped at its timeout of {}", step.timeout.unwrap_or_default()),
        Ending::Unstartable { reason, .. } | Ending::BadOutputs(reason) | Ending::Broken(reason) => reason.clone(),
        Ending::OutOfMemory(Some(limit)) => {
            format!("out of memory: its peak was {}, with a limit of {limit}", usage.peak_mem)
        }
        Ending::OutOfMemory(None) => {
            format!("out of memory: its peak was {}, and its host had no more", usage.peak_mem)
        }
        Ending::TooManyProcesses(most) => {
            format!("over the limit of {most} processes and threads; see `apollo up --max-processes`")
        }
        Ending::Preempted => "killed to make room for regular tasks".into(),
        Ending::Lost => "its host died, or fell silent".into(),
        Ending::Evicted => "its host was stopped, or lost its lease".into(),
        Ending::Vanished => "it succeeded, but its outputs were lost".into(),
        Ending::Cancelled => "cancelled".into(),
        Ending::Requeued => "stopped to be started again, by `scontrol requeue`".into(),
        Ending::Superseded => "another attempt succeeded first, or an input of it was made anew".into(),
    }
}

fn signal_name(signal: i32) -> Option<&'static str> {
    Some(match signal {
        libc::SIGHUP => "SIGHUP",
        libc::SIGINT => "SIGINT",
        libc::SIGILL => "SIGILL",
        libc::SIGABRT => "SIGABRT",
        libc::SIGBUS => "SIGBUS",
        libc::SIGFPE => "SIGFPE",
        libc::SIGKILL => "SIGKILL, perhaps for lack of memory",
        libc::SIGSEGV => "SIGSEGV",
        libc::SIGPIPE => "SIGPIPE",
        libc::SIGTERM => "SIGTERM",
        _ => return None,
    })
}

/// A job's tasks by state, such as "3 succeeded, 1 failed".
pub fn tally(tasks: TaskCounts) -> String {
    let counts = [
        (tasks.succeeded.saturating_sub(tasks.reused), "succeeded"),
        (tasks.reused, "reused"),
        (tasks.running, "running"),
        (tasks.waiting(), "waiting"),
        (tasks.failed, "failed"),
        (tasks.skipped, "skipped"),
        (tasks.cancelled, "cancelled"),
    ];
    let present = counts.iter().filter(|(number, _)| *number > 0).map(|(number, state)| format!("{number} {state}"));
    present.collect::<Vec<_>>().join(", ")
}

/// The line that tells how a job has ended, and after a failure what to do next.
pub fn outcome(job: &JobRecord) -> String {
    let (id, name, took, tasks) = (job.id, safe(&job.name), elapsed(job), job.progress.tasks);
    let cause = job.cause.as_ref().map_or(String::new(), |cause| format!(" ({})", safe(cause)));
    match job.state {
        JobState::Succeeded => {
            let reused = if tasks.reused > 0 { format!(", {} of them reused", tasks.reused) } else { String::new() };
            format!("Job {id} ({name}) succeeded: {} in {took}{reused}.", count(tasks.total, "task"))
        }
        JobState::Cancelled => format!("Job {id} ({name}) was cancelled after {took}{cause}: {}.", tally(tasks)),
        _ => format!(
            "Job {id} ({name}) failed after {took}{cause}: {}.\nSee `apollo logs {id} --failed`; `apollo retry {id}` runs again what did not succeed.",
            tally(tasks)
        ),
    }
}

/// A limit in words, such as "4 CPUs and 8G of memory". Resources that are unlimited are left out.
pub fn limit(limit: Resources) -> String {
    let cpus =
        (limit.cpus < Resources::UNLIMITED.cpus).then(|| Resources::new(limit.cpus, Default::default()).to_string());
    let mem = (limit.mem < Resources::UNLIMITED.mem).then(|| format!("{} of memory", limit.mem));
    cpus.into_iter().chain(mem).collect::<Vec<_>>().join(" and ")
}

/// A predicted time, which for a replica is endless.
pub fn predicted(time: Micros) -> String {
    if time >= FOREVER { "endless".into() } else { time.to_string() }
}

/// Until when a job is held, if it is.
pub fn hold(job: &JobRecord) -> Option<String> {
    match job.hold {
        hold if job.state.has_ended() || !hold.applies(now()) => None,
        hold if hold.is_on => Some(format!("until `apollo release {}`", job.id)),
        hold => Some(format!("for another {}", hold.not_before - now())),
    }
}
