//! Runs independent simulations side by side.

use anyhow::{Result, anyhow};

/// Does the work on all cores, and gives the results in order.
pub fn on_all_cores<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let (queue, queued) = crossbeam::channel::bounded(items.len());
    items.iter().enumerate().for_each(|item| _ = queue.send(item));
    drop(queue);
    let worker = || queued.iter().map(|(position, item)| (position, work(item))).collect::<Vec<_>>();
    let cores = std::thread::available_parallelism()?.get();
    let mut results = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(worker)).collect();
        let results = workers.into_iter().map(|worker| worker.join().map_err(|_| anyhow!("a simulation panicked")));
        results.collect::<Result<Vec<_>>>().map(|results| results.into_iter().flatten().collect::<Vec<_>>())
    })?;
    results.sort_by_key(|(position, _)| *position);
    results.into_iter().map(|(_, result)| result).collect()
}
