//! Starts daemons on loopback and runs commands against them. Every daemon stops when the test's process does.

mod fixtures;
mod host;
pub mod http;
pub mod namespaces;
mod process;
mod queries;
mod wait;
mod workdir;

use serde_json::Value;

pub use self::fixtures::{ONE_LINE_COUNT, assert_no_overlap, noise};
pub use self::host::{APOLLO, Host, named};
pub use self::process::{Ran, begin, finish, interruptible, is_alive, parent_of, run, signal};
pub use self::wait::wait_until;

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// For a test that needs something which this machine may lack. `.ci/run` allows no skip.
pub fn skip<T>(reason: &str) -> Option<T> {
    assert!(std::env::var_os("APOLLO_TEST_ALL").is_none(), "{reason}");
    // Not `eprintln!`, which a passing test would swallow.
    let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("SKIPPED: {reason}\n").as_bytes());
    None
}
