//! EASY backfill (Lifka, 1995), as a central scheduler that knows every host's state at once and takes no time.
//!
//! Tasks start in order of arrival. The first that does not fit gets a reservation, and a later one may pass it if by the
//! estimates that does not put it off. The reservation is made anew at each event, and tasks are packed as tightly as they go.

use apollo_shared::model::estimate::Estimate;
use apollo_shared::model::time::Micros;

use crate::{Job, Setup};

#[derive(Clone, Copy)]
struct Task {
    job: usize,
    hosts: usize,
    cpus: u32,
    estimate: Micros,
    runtime: Micros,
}

/// The tasks that run on one host, each with its start.
type Host = Vec<(Task, Micros)>;

/// When the task at the head of the queue should start, and how many CPUs of each host others may keep beyond that.
struct Reservation {
    at: Micros,
    spare: Vec<u32>,
}

fn reserve(hosts: &[Host], capacity: u32, now: Micros, head: Task) -> Reservation {
    let end = |&(task, start): &(Task, Micros)| now + Estimate::exactly(task.estimate).remaining(now - start);
    let free_at =
        |host: &Host, at: Micros| capacity - host.iter().filter(|it| end(it) > at).map(|it| it.0.cpus).sum::<u32>();
    let first_room = |host: &Host| host.iter().map(end).chain([now]).filter(|&at| free_at(host, at) >= head.cpus).min();
    let mut order = Vec::from_iter(hosts.iter().map(first_room).zip(0..));
    order.sort_unstable();
    let (at, mut spare) = (order[head.hosts - 1].0.unwrap_or(now), vec![capacity; hosts.len()]);
    order[..head.hosts].iter().for_each(|&(_, host)| spare[host] = free_at(&hosts[host], at) - head.cpus);
    Reservation { at, spare }
}

/// Gives each task's job and start, and the last end. Each job has one step.
pub(super) fn schedule(setup: &Setup, jobs: &[Job]) -> (Vec<(usize, Micros)>, Micros) {
    let (capacity, mut hosts) = (setup.capacity.cpus.0, vec![Host::new(); setup.hosts as usize]);
    let (mut arrivals, mut queue, mut starts) = (jobs.iter().enumerate().peekable(), Vec::new(), Vec::new());
    let mut now = Micros::ZERO;
    loop {
        let ends = hosts.iter().flatten().map(|&(task, start)| start + task.runtime);
        let Some(next) = ends.chain(arrivals.peek().map(|(_, job)| job.arrival)).min() else { return (starts, now) };
        now = next;
        hosts.iter_mut().for_each(|host| host.retain(|&(task, start)| start + task.runtime > now));
        while let Some((job, arrived)) = arrivals.next_if(|(_, job)| job.arrival <= now) {
            let step = &arrived.plan.spec().steps[0];
            let (hosts, cpus, estimate) = (step.host_count() as usize, step.cpus.0, step.estimate.unwrap_or_default());
            queue.extend(arrived.runtimes.iter().map(|&runtime| Task { job, hosts, cpus, estimate, runtime }));
        }
        let mut free = Vec::from_iter(hosts.iter().map(|host| capacity - host.iter().map(|it| it.0.cpus).sum::<u32>()));
        let (mut reservation, mut stuck) = (None::<Reservation>, None);
        queue.retain(|&task: &Task| {
            if stuck == Some(task.job) {
                return true;
            }
            let mut limit = reservation.as_mut().filter(|it| now + task.estimate > it.at).map(|it| &mut it.spare);
            let fits =
                |&host: &usize| free[host].min(limit.as_ref().map_or(capacity, |spare| spare[host])) >= task.cpus;
            let mut chosen = Vec::from_iter((0..hosts.len()).filter(fits));
            if chosen.len() < task.hosts {
                reservation.get_or_insert_with(|| reserve(&hosts, capacity, now, task));
                stuck = Some(task.job);
                return true;
            }
            chosen.sort_by_key(|&host| free[host]);
            for &host in &chosen[..task.hosts] {
                free[host] -= task.cpus;
                limit.iter_mut().for_each(|spare| spare[host] -= task.cpus);
                hosts[host].push((task, now));
            }
            starts.push((task.job, now));
            false
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_task_passes_the_head_of_the_queue_and_a_long_one_does_not() {
        let job = |(hosts, secs): (u32, u64)| {
            let text = format!("step.s = {{ hosts = {hosts}, estimate = '{secs}s' }}");
            Job::from_toml(&text, |_| Micros::from_secs(secs)).unwrap()
        };
        let (starts, end) = schedule(&Setup::new(2, 1), &[(1, 10), (2, 5), (1, 11), (1, 10)].map(job));
        assert_eq!(starts, [(0, 0), (3, 0), (1, 10), (2, 15)].map(|(job, secs)| (job, Micros::from_secs(secs))));
        assert_eq!(end, Micros::from_secs(26));
    }
}
