//! Runs a package manager, and tells from what it printed why it has failed.

use std::io::ErrorKind;
use std::process::{Command, Stdio};

use apollo_shared::stored::spec::BuildFailure;
use serde_json::Value;

use super::{Result, refusal};
use crate::runner::environment::WITHHELD;

const LOG_LINES: usize = 40;
const LONGEST_LINE: usize = 1_000;
/// What the tools say, in lower case, if the fault is this machine's and not the recipe's.
const OF_THE_MACHINE: [&str; 20] = [
    "could not resolve host",
    "couldn't resolve host",
    "could not connect",
    "couldn't connect",
    "connection refused",
    "connection broken",
    "connection reset",
    "network is unreachable",
    "no route to host",
    "no such host",
    "dial tcp",
    "timed out",
    "timeout was reached",
    "unauthorized",
    "authentication required",
    "access to the resource is denied",
    "no module named pip",
    "no module named venv",
    "no such option: --python",
    "error loading trust policy",
];

/// Gives what it has printed on stdout. `package` names what to install if the program is missing.
pub fn run(command: &mut Command, package: &str) -> Result<Vec<u8>> {
    WITHHELD.iter().for_each(|name| _ = command.env_remove(name));
    let ran = command.stdin(Stdio::null()).output().map_err(|error| {
        let program = command.get_program().to_string_lossy();
        let log = match error.kind() {
            ErrorKind::NotFound => format!("`{program}` is not on the PATH; install {package}"),
            _ => format!("cannot run `{program}`: {error}"),
        };
        BuildFailure { log, is_local: true }
    })?;
    if ran.status.success() {
        return Ok(ran.stdout);
    }
    // With `--json`, micromamba puts its messages in a document.
    let messages = json(&ran.stdout).ok().and_then(|document| {
        let entries = document["log_history"].as_array()?.iter();
        Some(Vec::from_iter(entries.filter_map(|entry| entry["message"].as_str())).join("\n"))
    });
    let printed = messages.unwrap_or_else(|| String::from_utf8_lossy(&ran.stdout).into());
    let printed = format!("{printed}\n{}", String::from_utf8_lossy(&ran.stderr));
    let mut lines = Vec::from_iter(printed.lines().filter(|line| !line.trim().is_empty()));
    lines.dedup();
    let shown = |line: &&str| String::from_iter(without_credentials(line).chars().take(LONGEST_LINE));
    let log = Vec::from_iter(lines[lines.len().saturating_sub(LOG_LINES)..].iter().map(shown)).join("\n");
    let printed = printed.to_lowercase();
    let is_local = OF_THE_MACHINE.iter().any(|words| printed.contains(words));
    Err(BuildFailure { log: if log.is_empty() { format!("it ended with {}", ran.status) } else { log }, is_local })
}

pub fn json(bytes: &[u8]) -> Result<Value> {
    serde_json::from_slice(bytes).map_err(|error| refusal(format!("cannot read what the tool has reported: {error}")))
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Hides the user and password in each URL, its query, and the token in a conda channel's.
fn without_credentials(line: &str) -> String {
    let hide = |word: &str| {
        let Some((scheme, rest)) = word.split_once("://") else { return word.to_owned() };
        let (server, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let server = server.rsplit_once('@').map_or(server.into(), |(_, host)| format!("***@{host}"));
        let path = path.split('?').next().unwrap_or(path);
        match path.strip_prefix("/t/") {
            Some(rest) => format!("{scheme}://{server}/t/***/{}", rest.split_once('/').map_or("", |parts| parts.1)),
            None => format!("{scheme}://{server}{path}"),
        }
    };
    Vec::from_iter(line.split(' ').map(hide)).join(" ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_log_has_no_credentials() {
        let line = "at https://me:se@cret@host/simple?key=k and [https://host/t/token/main]";
        assert_eq!(super::without_credentials(line), "at https://***@host/simple and [https://host/t/***/main]");
    }
}
