//! `trace`: a job in the trace-event format. Each host is a process, and each attempt an event on one of its threads.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::io::{BufWriter, Write};

use anyhow::Result;
use apollo_shared::model::ids::HostId;
use apollo_shared::model::time::Moment;
use apollo_shared::stored::record::AttemptRecord;
use serde_json::json;

use crate::client::{Client, JobRef, Records, plan_of};
use crate::output::clock::present;
use crate::output::json::Attempt;

/// One host's rows. A viewer draws events that overlap in a row as nested calls, so each attempt gets a row that is free.
#[derive(Default)]
struct Rows {
    busy: BinaryHeap<Reverse<(Moment, usize)>>,
    free: BTreeSet<usize>,
}

impl Rows {
    /// Returns a row that is free from `start` to `end`. Call it in the order of the attempts' starts.
    fn take(&mut self, start: Moment, end: Moment) -> usize {
        while let Some(&Reverse((_, row))) = self.busy.peek().filter(|first| first.0.0 <= start) {
            self.busy.pop();
            self.free.insert(row);
        }
        let row = self.free.pop_first().unwrap_or(self.busy.len() + 1);
        self.busy.push(Reverse((end, row)));
        row
    }
}

fn end(attempt: &AttemptRecord, now: Moment) -> Moment {
    if attempt.ending.is_some() {
        attempt.started + attempt.actual.runtime + attempt.usage.frozen
    } else {
        now.max(attempt.started)
    }
}

pub async fn trace(client: &mut Client, job: JobRef) -> Result<()> {
    let job = client.job(job).await?;
    let plan = plan_of(client, job.id).await?;
    let (mut records, mut attempts) = (Records::new(job.id, &plan), Vec::new());
    while let Some(record) = records.next(client).await? {
        attempts.extend((1..).zip(record.attempts).map(|(number, attempt)| (record.task, number, attempt)));
    }
    attempts.sort_by_key(|(.., attempt)| attempt.started);
    let origin = attempts.first().map_or(job.submitted, |(.., first)| first.started.min(job.submitted));

    let (mut out, mut hosts) = (BufWriter::new(crate::output::stdout()), BTreeMap::<HostId, Rows>::new());
    let (last_host, mut threads) =
        (attempts.iter().map(|(.., attempt)| attempt.host.0).max().unwrap_or(0), BTreeMap::new());
    let about = json!({ "job": job.id.0, "name": job.name });
    write!(out, r#"{{"displayTimeUnit":"ms","otherData":{about},"traceEvents":["#)?;
    for (position, (task, number, attempt)) in attempts.iter().enumerate() {
        let (host, step, end) =
            (client.host_name(attempt.host).await?, plan.step(plan.step_of(*task)), end(attempt, present(&job)));
        writeln!(out, "{}", if position == 0 { "" } else { "," })?;
        if !hosts.contains_key(&attempt.host) {
            let event = json!({ "ph": "M", "name": "process_name", "pid": attempt.host.0, "args": { "name": host } });
            writeln!(out, "{event},")?;
        }
        let row = hosts.entry(attempt.host).or_default().take(attempt.started, end);
        // Viewers assume that thread numbers are unique across processes, and differ from every process's number.
        let next = u64::from(last_host) + 1 + threads.len() as u64;
        let thread = *threads.entry((attempt.host, row)).or_insert(next);
        let mut args = serde_json::to_value(Attempt::new(attempt, client, step, present(&job)).await?)?;
        args["attempt"] = u32::into(*number);
        let event = json!({
            "ph": "X",
            "name": plan.task_name(*task),
            "cat": step.name,
            "pid": attempt.host.0,
            "tid": thread,
            "ts": (attempt.started - origin).0,
            "dur": (end - attempt.started).0,
            "args": args,
        });
        write!(out, "{event}")?;
    }
    writeln!(out, "\n]}}")?;
    Ok(out.flush()?)
}
