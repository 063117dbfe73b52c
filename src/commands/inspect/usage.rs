//! `top` and `usage`.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use apollo_shared::model::resources::Bytes;

use crate::client::Client;
use crate::client::cluster::{running, usage};
use crate::output::json::{Class, Payer, Running};
use crate::output::{self, hide_if_empty, note, print, print_json, print_table, print_wide_table, safe, table};

const REFRESH_GAP: Duration = Duration::from_secs(2);
/// The lines of a screen that are not tasks.
const OTHER_LINES: usize = 6;

pub async fn top(client: &mut Client, host: Option<&str>, limit: Option<usize>, once: bool, json: bool) -> Result<()> {
    loop {
        let height = console::Term::stdout().size_checked().filter(|_| !once && !json).map(|size| usize::from(size.0));
        let fitting = height.map_or(usize::MAX, |height| height.saturating_sub(OTHER_LINES).max(1));
        let running = running::list(client, host, limit.unwrap_or(fitting)).await?;
        if json {
            return print_json(&running);
        } else if height.is_none() {
            return print_running(&running);
        }
        write!(output::stdout(), "\x1b[H\x1b[J")?;
        print_running(&running)?;
        note(console::style("Ctrl-C ends this.").dim());
        tokio::time::sleep(REFRESH_GAP).await;
    }
}

fn print_running(Running { total, silent_hosts, tasks }: &Running) -> Result<()> {
    let mut rows = table(&[">JOB", "NAME", "TASK", "USER", "HOST", ">CPUS", ">MEMORY", ">GPUS", ">TIME", "CLASS"]);
    for task in tasks {
        let of = |used: Option<String>, asked: Option<String>| {
            Vec::from_iter([used.unwrap_or("-".into())].into_iter().chain(asked)).join("/")
        };
        let size = |bytes| Bytes(bytes).to_string();
        rows.add_row([
            task.job.to_string(),
            console::truncate_str(&safe(&task.job_name), 20, "…").into(),
            safe(task.task.as_deref().unwrap_or("(moving files)")),
            safe(task.user.as_deref().unwrap_or_default()),
            safe(&task.host),
            of(task.used_cpus.map(|used| format!("{:.1}", used.0.as_f64())), Some(task.cpus.0.to_string())),
            of(task.used_mem_bytes.map(size), (task.mem_bytes > 0).then(|| size(task.mem_bytes))),
            if task.gpus > 0.0 { task.gpus.to_string() } else { String::new() },
            task.runtime_ms.0.to_string(),
            match task.class {
                _ if task.frozen => "frozen".into(),
                Class::Opportunistic => "opportunistic".into(),
                Class::Regular => String::new(),
            },
        ]);
    }
    [7, 9].into_iter().for_each(|column| hide_if_empty(&mut rows, column));
    match tasks.len() as u64 {
        _ if *total == 0 => note("No task is running."),
        shown => {
            print_wide_table(&rows, &["USER", "NAME"])?;
            note(format_args!("{shown} of {total} running. CPUs and memory are used/reserved."));
        }
    }
    if !silent_hosts.is_empty() {
        note(format_args!("No answer from {}.", safe(&silent_hosts.join(", "))));
    }
    Ok(())
}

pub async fn usage(client: &mut Client, by: Payer, since: Option<&str>, json: bool) -> Result<()> {
    let since = since.map(usage::since).transpose().map_err(output::usage)?.unwrap_or_default();
    let all = usage::list(client, by, since).await?;
    if json {
        return print_json(&all);
    } else if all.is_empty() {
        return print("No task has run in that time.");
    }
    let title = if by == Payer::User { "USER" } else { "GROUP" };
    let mut rows = table(&[title, ">JOBS", ">ATTEMPTS", ">CPU-HOURS", ">USED", ">GPU-HOURS", ">GIB-HOURS"]);
    for sum in all {
        let hours = [sum.cpu_hours, sum.used_cpu_hours, sum.gpu_hours, sum.mem_gib_hours].map(|it| format!("{it:.2}"));
        rows.add_row([safe(&sum.name), sum.jobs.to_string(), sum.attempts.to_string()].into_iter().chain(hours));
    }
    print_table(&rows)?;
    note("The hours are those reserved. USED is the CPU time of the attempts that have ended.");
    Ok(())
}
