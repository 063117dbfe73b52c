//! How long a regular task takes to start on real daemons that are full of opportunistic work.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use apollo_bench::cluster::Cluster;
use serde_json::Value;

const HOSTS: u32 = 3;
const ROUNDS: usize = 6;

struct Bench<'a> {
    cluster: Cluster,
    dir: &'a Path,
}

impl Bench<'_> {
    fn apollo(&self, args: &[&str]) -> Result<Value> {
        self.cluster.apollo(&[&["--json"], args].concat(), self.dir)
    }

    fn wait_until(&self, args: &[&str], condition: impl Fn(&Value) -> bool) -> Result<()> {
        let began = Instant::now();
        while !condition(&self.apollo(args)?) {
            ensure!(began.elapsed() < Duration::from_secs(60), "gave up waiting on {args:?}");
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    /// From before the command starts until the task has read the clock.
    fn start_time(&self, flags: &[&str]) -> Result<Duration> {
        let began = SystemTime::UNIX_EPOCH.elapsed()?;
        self.apollo(&[&["run", "--group=promised"], flags, &["-c", "date +%s%N > started; sleep 0.2"]].concat())?;
        Ok(Duration::from_nanos(std::fs::read_to_string(self.dir.join("started"))?.trim().parse()?) - began)
    }
}

pub fn preemption(binary: &Path) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let bench = Bench { cluster: Cluster::start(binary, &dir.path().join("home"), HOSTS, 2)?, dir: dir.path() };
    let half = format!("--mem={}B", bench.apollo(&["hosts"])?[0]["mem_bytes"].as_u64().context("no memory")? * 2 / 5);
    let set_quota = |cpus: u32| bench.apollo(&["group", "set", "promised", &format!("--cpus={cpus}")]);
    set_quota(2 * HOSTS)?;
    println!("\n| Real daemons, with | Median start | Worst | Over idle |\n|---|--:|--:|--:|");
    let mut idle = None;
    let mut row = |name: &str, flags: &[&str], prepare: &dyn Fn() -> Result<()>| {
        let times = (0..ROUNDS).map(|_| prepare().and_then(|()| bench.start_time(flags)));
        let mut times = times.collect::<Result<Vec<_>>>()?;
        times.sort_unstable();
        let (median, worst) = (times[ROUNDS / 2], times[ROUNDS - 1]);
        let ratio = median.div_duration_f64(*idle.get_or_insert(median));
        println!("| {name} | {} ms | {} ms | {ratio:.1} |", median.as_millis(), worst.as_millis());
        anyhow::Ok(())
    };
    row("Idle hosts", &[], &|| Ok(()))?;

    let spin = "until [ -e end ]; do :; done";
    let job = bench.apollo(&["submit", &half, &format!("--each=i=1-{}", 2 * HOSTS), "-c", spin])?["id"].to_string();
    let is_full = |status: &Value| status["frozen"] == 0 && status["tasks"]["running"] == 2 * HOSTS;
    let fill = || bench.wait_until(&["status", &job], is_full);
    row("Tasks to freeze", &[], &fill)?;
    row("Tasks to kill", &[&half], &fill)?;

    fill()?;
    let attempts = |tasks: &Value| -> Vec<Value> {
        tasks.as_array().into_iter().flatten().flat_map(|task| task["attempts"].as_array().cloned()).flatten().collect()
    };
    let before = attempts(&bench.apollo(&["tasks", &job])?).len();
    set_quota(0)?;
    bench.wait_until(&["tasks", &job], |tasks| attempts(tasks).iter().any(|attempt| attempt["upgraded"] == true))?;
    std::fs::write(dir.path().join("end"), "")?;
    bench.apollo(&["wait", &job])?;
    let all = attempts(&bench.apollo(&["tasks", &job])?);
    let count = |key: &str, value: Value| all.iter().filter(|attempt| attempt[key] == value).count();
    ensure!(all.len() == before, "an upgrade started a task again");
    let (killed, upgraded) = (count("outcome", "preempted".into()), count("upgraded", true.into()));
    println!(
        "\nThe opportunistic job, which has no retries, succeeded: {killed} attempts killed, {upgraded} upgraded in place."
    );
    Ok(())
}
