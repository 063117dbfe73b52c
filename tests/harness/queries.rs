//! Asks a host about the cluster and its jobs, and waits for their state to change.

use serde_json::Value;

use super::host::Host;
use super::text;
use super::wait::wait_until;

/// The exit status of a command that cannot reach the ledger or a daemon.
const OUT_OF_REACH: i32 = 3;

impl Host {
    #[track_caller]
    pub fn attempts(&self, job: &str) -> Vec<Value> {
        self.list(&["tasks", job]).iter().flat_map(|task| task["attempts"].as_array().unwrap().clone()).collect()
    }

    /// For each task, its attempts' outcomes.
    pub fn outcomes(&self, job: &str) -> Vec<Vec<String>> {
        let of = |task: &Value| {
            task["attempts"].as_array().unwrap().iter().map(|attempt| text(&attempt["outcome"])).collect()
        };
        self.list(&["tasks", job]).iter().map(of).collect()
    }

    /// A job's status, or null while the ledger is out of reach. An election on a busy machine can outlast a command.
    #[track_caller]
    fn polled_status(&self, job: &str) -> Value {
        let ran = self.apollo(&["--json", "status", job]);
        if ran.code == OUT_OF_REACH { Value::Null } else { serde_json::from_str(&ran.exits(0).stdout).unwrap() }
    }

    /// Waits until the ledger answers this host, as after the loss of its leader.
    #[track_caller]
    pub fn wait_for_ledger(&self) {
        wait_until("the ledger answers", || self.apollo(&["jobs", "--limit=1"]).code != OUT_OF_REACH);
    }

    /// Waits until the job has a manager on a host other than `old`.
    #[track_caller]
    pub fn wait_for_takeover(&self, job: &str, old: &str) {
        let has_moved = || self.polled_status(job)["manager"].as_str().is_some_and(|manager| manager != old);
        wait_until("the job has another manager", has_moved);
    }

    /// Waits until this host's own copy of the ledger has `text`, such as a job's name. A commit needs only a majority.
    #[track_caller]
    pub fn wait_for_ledger_copy(&self, text: &str) {
        wait_until("the host's copy of the ledger is up to date", || {
            let bytes = std::fs::read(self.home.join("ledger.redb")).unwrap_or_default();
            bytes.windows(text.len()).any(|window| window == text.as_bytes())
        });
    }

    pub fn manager(&self, job: &str) -> String {
        text(&self.json(&["status", job])["manager"])
    }

    #[track_caller]
    pub fn wait_for_tasks(&self, job: &str, state: &str, count: u32) {
        wait_until(&format!("{count} tasks are {state}"), || self.polled_status(job)["tasks"][state] == count);
    }

    pub fn names_where(&self, chosen: impl Fn(&Value) -> bool) -> Vec<String> {
        self.list(&["hosts"]).iter().filter(|host| chosen(host)).map(|host| text(&host["name"])).collect()
    }

    #[track_caller]
    pub fn wait_for_hosts(&self, count: usize) {
        let up = || self.list(&["hosts"]).iter().filter(|host| host["state"] == "up").count();
        wait_until(&format!("{count} hosts are up"), || up() == count);
    }

    #[track_caller]
    pub fn wait_for_voters(&self, count: usize) -> Vec<String> {
        let voters = || self.names_where(|host| host["ledger_voter"] == true);
        wait_until(&format!("{count} hosts are voters"), || voters().len() == count);
        voters()
    }

    #[track_caller]
    pub fn leader(&self) -> String {
        let mut leaders = Vec::new();
        wait_until("the ledger has a leader", || {
            leaders = self.names_where(|host| host["ledger_leader"] == true);
            !leaders.is_empty()
        });
        leaders.remove(0)
    }

    pub fn stored_files(&self) -> usize {
        let jobs = std::fs::read_dir(self.home.join("store")).unwrap().flatten();
        jobs.flat_map(|job| std::fs::read_dir(job.path())).flatten().count()
    }

    /// How many results this host's store holds.
    pub fn stored_results(&self) -> usize {
        let files = walkdir::WalkDir::new(self.home.join("store")).into_iter().flatten();
        files.filter(|file| file.path().extension().is_some_and(|extension| extension == "result")).count()
    }
}
