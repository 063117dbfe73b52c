//! Adds up what the retained jobs have reserved and used.

use std::collections::BTreeMap;

use anyhow::Result;
use apollo_shared::model::ids::JobId;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::wire::client::rpc::ListQueue;

use crate::client::{Client, Records, plan_of};
use crate::output::clock::{actual, now, present};
use crate::output::json::{Payer, Usage};

/// Reads the moment that a span such as `7d` lies back, or a local date or time such as `2027-01-31`.
pub fn since(text: &str) -> Result<Moment, String> {
    let local =
        text.parse::<jiff::civil::DateTime>().and_then(|time| time.to_zoned_datetime(jiff::tz::TimeZone::system()));
    match text.parse::<jiff::Timestamp>().or(local.map(|time| time.timestamp())) {
        Ok(at) => Ok(Moment(at.as_microsecond().max(0) as u64)),
        Err(_) => match text.parse::<Micros>() {
            Ok(span) => Ok(Moment(now().0.saturating_sub(span.0))),
            Err(_) => Err(format!("`{text}` is neither a span, such as 7d, nor a date, such as 2027-01-31")),
        },
    }
}

/// The largest first. An attempt that began before `since` counts with its later part.
pub async fn list(client: &mut Client, by: Payer, since: Moment) -> Result<Vec<Usage>> {
    let (mut all, mut from) = (BTreeMap::<String, Usage>::new(), JobId(0));
    loop {
        let page = client.call(ListQueue { from, since, only: None }).await?;
        let Some((last, _)) = page.last() else { break };
        from = JobId(last.id.0.saturating_add(1));
        for (job, _) in page.iter().filter(|(job, _)| job.batches > 0) {
            let (plan, name) = (plan_of(client, job.id).await?, if by == Payer::User { &job.user } else { &job.group });
            let (mut records, mut has_any) = (Records::new(job.id, &plan), false);
            while let Some(record) = records.next(client).await? {
                let step = plan.sized_step(record.task);
                for attempt in &record.attempts {
                    let runtime = actual(attempt, present(job)).runtime;
                    let end = attempt.started + runtime + attempt.usage.frozen;
                    if end < since {
                        continue;
                    }
                    let (counted, sum) = (runtime.min(end - since), all.entry(name.clone()).or_default());
                    let (hours, part) = (counted.secs_f64() / 3_600.0, counted.0 as f64 / runtime.0.max(1) as f64);
                    let hours = hours * f64::from(step.host_count());
                    sum.jobs += u64::from(!std::mem::replace(&mut has_any, true));
                    sum.attempts += 1;
                    sum.cpu_hours += hours * attempt.info.cpus.unwrap_or(step.cpus).as_f64();
                    sum.used_cpu_hours += part * attempt.usage.cpu.secs_f64() / 3_600.0;
                    sum.gpu_hours += hours * step.gpus.as_f64();
                    sum.mem_gib_hours += hours * attempt.info.reserved_mem.0 as f64 / f64::from(1 << 30);
                }
            }
        }
    }
    let mut listed = Vec::from_iter(all.into_iter().map(|(name, sum)| Usage { name, ..sum }));
    listed.sort_by(|a, b| b.cpu_hours.total_cmp(&a.cpu_hours));
    Ok(listed)
}
