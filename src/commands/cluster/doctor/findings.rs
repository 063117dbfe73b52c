//! How `doctor` judges the facts about a machine, and how it prints its findings.

use anyhow::Result;
use apollo_process_node::daemon::OPEN_FILES;
use apollo_shared::model::resources::Bytes;
use apollo_shared::wire::client::checkup::{Checkup, MachineFacts};
use console::style;
use serde::Serialize;

use crate::output::{self, safe};

const NO_ROOM: Bytes = Bytes::mib(64);
const LITTLE_ROOM: Bytes = Bytes::mib(1_024);
const FEW_PROCESSES: u64 = 1_024;
const MOST_NAMED: usize = 5;
/// The width of a line's first two columns: the finding's status, and the name of its check.
const MARGIN: usize = 20;
const ORDER: [&str; 11] =
    ["home", "daemon", "ledger", "token", "network", "version", "disk", "limits", "isolation", "shell", "images"];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    /// The hosts for which the same thing was found.
    hosts: Vec<String>,
    detail: String,
    fix: Option<String>,
}

#[derive(Default)]
pub(super) struct Findings {
    all: Vec<Finding>,
    /// The host that the next findings are about.
    pub subject: Option<String>,
}

impl Findings {
    fn add(&mut self, check: &'static str, status: Status, detail: String, fix: Option<String>) {
        let hosts = Vec::from_iter(self.subject.clone());
        match self.all.iter_mut().find(|other| (other.check, &other.detail, &other.fix) == (check, &detail, &fix)) {
            Some(same) => same.hosts.extend(hosts),
            None => self.all.push(Finding { check, status, hosts, detail, fix }),
        }
    }

    pub fn pass(&mut self, check: &'static str, detail: impl Into<String>) {
        self.add(check, Status::Ok, detail.into(), None);
    }

    pub fn warn(&mut self, check: &'static str, detail: impl Into<String>, fix: impl Into<String>) {
        self.add(check, Status::Warning, detail.into(), Some(fix.into()));
    }

    pub fn fail(&mut self, check: &'static str, detail: impl Into<String>, fix: impl Into<String>) {
        self.add(check, Status::Failed, detail.into(), Some(fix.into()));
    }

    pub fn has_failure(&self) -> bool {
        self.all.iter().any(|finding| finding.status == Status::Failed)
    }

    pub fn judge_version(&mut self, version: &str) {
        match env!("CARGO_PKG_VERSION") {
            own if own == version => self.pass("version", format!("{version}, as this command")),
            own => self.warn(
                "version",
                format!("the daemon is {version}, and this command {own}"),
                "install one version everywhere, and restart the daemons one by one",
            ),
        }
    }

    pub fn judge_daemon(&mut self, checkup: &Checkup) {
        self.judge_version(&checkup.version);
        self.judge_machine(&checkup.machine);
        self.judge_images(checkup.no_images.as_deref());
        match &checkup.no_cgroup {
            None => self.pass("isolation", "each task has a cgroup"),
            Some(reason) => self.warn(
                "isolation",
                format!("tasks are only watched, and can overshoot their memory for a moment: {reason}"),
                "run the daemon under systemd with delegation; see `apollo unit --help`",
            ),
        }
    }

    pub fn judge_images(&mut self, why_not: Option<&str>) {
        match why_not {
            None => self.pass("images", "steps with an `image` can run"),
            Some(reason) => self.warn(
                "images",
                format!("no step with an `image` is sent here: {reason}"),
                "if you need those, install bubblewrap, allow unprivileged user namespaces, and `apollo restart`",
            ),
        }
    }

    pub fn judge_machine(&mut self, machine: &MachineFacts) {
        let (home, elsewhere) = (&machine.home, "or set APOLLO_HOME to a directory on a local disk with room");
        let make_room = format!("free some, or keep less with `apollo retention`, {elsewhere}");
        match (&machine.unwritable, machine.free) {
            (Some(reason), _) => {
                self.fail("disk", format!("cannot write in {home}: {reason}"), format!("mend that, {elsewhere}"))
            }
            (_, Some(free)) if free < NO_ROOM => self.fail("disk", format!("{home} has only {free} free"), make_room),
            (_, Some(free)) if free < LITTLE_ROOM => {
                self.warn("disk", format!("{home} has only {free} free"), make_room)
            }
            _ if machine.is_on_network => self.warn(
                "disk",
                format!("{home} is on a network file system, which slows sandboxes and the ledger"),
                "set APOLLO_HOME to a directory on a local disk, and join again",
            ),
            _ => self.pass("disk", "the home is local and writable, and has room"),
        }
        let limits = [
            (machine.open_files, OPEN_FILES, "open files", "nofile"),
            (machine.processes, FEW_PROCESSES, "processes", "nproc"),
        ];
        if limits.iter().all(|&(limit, least, ..)| limit.is_none_or(|limit| limit >= least)) {
            self.pass("limits", "enough open files and processes");
        }
        for (limit, least, what, key) in limits {
            let Some(limit) = limit.filter(|&limit| limit < least) else { continue };
            let setting = key.to_uppercase();
            let fix = format!("raise `{key}` to {least} in /etc/security/limits.conf, or Limit{setting} in the unit");
            self.warn("limits", format!("only {limit} {what} are allowed"), fix);
        }
        if machine.has_bash {
            self.pass("shell", "bash is on the PATH");
        } else {
            let fix = "install it, or add its directory to the daemon's PATH";
            self.fail("shell", "bash is not on the PATH, so scripts cannot run", fix);
        }
    }

    pub fn print(&mut self, json: bool) -> Result<()> {
        self.all.sort_by_key(|finding| ORDER.iter().position(|check| *check == finding.check));
        if json {
            return output::print_json(&self.all);
        }
        for Finding { check, status, hosts, detail, fix } in &self.all {
            let mark = match status {
                Status::Ok => style("ok     ").green(),
                Status::Warning => style("warning").yellow(),
                Status::Failed => style("FAILED ").red(),
            };
            let whose = match hosts.len() {
                0 => String::new(),
                1..=MOST_NAMED => format!("{}: ", hosts.join(", ")),
                count => format!("{} and {} more: ", hosts[..MOST_NAMED - 1].join(", "), count + 1 - MOST_NAMED),
            };
            output::print(format_args!("{mark}  {check:<9}  {}", wrapped(&format!("{whose}{detail}"))))?;
            fix.iter()
                .try_for_each(|fix| output::print(format_args!("{:MARGIN$}{}", "", wrapped(&format!("fix: {fix}")))))?;
        }
        Ok(())
    }
}

/// Wraps text to the terminal's width, if there is a terminal.
fn wrapped(text: &str) -> String {
    let columns = console::Term::stdout().size_checked().map_or(usize::MAX, |(_, columns)| usize::from(columns));
    let options =
        textwrap::Options::new(columns.max(2 * MARGIN) - MARGIN).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(&safe(text), options.break_words(false)).join(&format!("\n{:MARGIN$}", ""))
}
