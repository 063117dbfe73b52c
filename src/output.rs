//! What commands print. Data goes to stdout, and messages to stderr.

pub mod clock;
pub mod describe;
mod error;
pub mod forecast;
pub mod json;
mod progress;
pub mod status;
mod streams;
mod tables;

use std::fmt::Display;
use std::io::{BufWriter, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use serde::Serialize;

pub use self::error::{is_closed_pipe, report, status_of, usage};
pub use self::progress::ProgressBar;
pub use self::streams::{Stdout, finish_stdout, is_unwritten, stderr, stdout};
pub use self::tables::{hide_if_empty, print_table, print_wide_table, table};

/// Prints a line on stdout. Unlike `println!`, it does not panic on a closed pipe.
pub fn print(text: impl Display) -> Result<()> {
    Ok(writeln!(stdout(), "{text}")?)
}

pub fn note(text: impl Display) {
    let _ = writeln!(stderr(), "{text}");
}

static IS_HUSHED: AtomicBool = AtomicBool::new(false);

/// From now on [`note_once`] says nothing.
pub fn hush() {
    IS_HUSHED.store(true, Ordering::Relaxed);
}

/// Prints news of a wait on stderr, unless it repeats the last such news.
pub fn note_once(text: &str) {
    static LAST: Mutex<String> = Mutex::new(String::new());
    if !IS_HUSHED.load(Ordering::Relaxed)
        && LAST.lock().is_ok_and(|mut last| std::mem::replace(&mut *last, text.into()) != text)
    {
        note(text);
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string(value)?)
}

/// Prints an array one item at a time, so that a million tasks need no more memory than one.
pub struct JsonArray {
    out: BufWriter<Stdout>,
    is_open: bool,
}

impl JsonArray {
    pub fn new() -> Self {
        Self { out: BufWriter::new(stdout()), is_open: false }
    }

    pub fn push(&mut self, item: &impl Serialize) -> Result<()> {
        self.out.write_all(if std::mem::replace(&mut self.is_open, true) { b",\n" } else { b"[\n" })?;
        Ok(self.out.write_all(&serde_json::to_vec(item)?)?)
    }

    pub fn finish(mut self) -> Result<()> {
        self.out.write_all(if self.is_open { b"\n]\n" } else { b"[]\n" })?;
        Ok(self.out.flush()?)
    }
}

/// Escapes whatever in a user's text a terminal would act on.
pub fn safe(text: &str) -> String {
    let mut shown = String::new();
    for c in text.chars() {
        let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

pub fn count(number: u32, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The name of a job's, a task's or a host's state, in its colour.
pub fn coloured(state: impl Display) -> String {
    let state = state.to_string();
    let text = console::style(&state);
    match state.as_str() {
        "succeeded" | "up" | "ready" => text.green(),
        "failed" | "down" | "unready" => text.red(),
        "running" => text.cyan(),
        "cancelled" | "skipped" | "draining" | "stopping" | "held" => text.yellow(),
        _ => text,
    }
    .to_string()
}

/// Takes warnings for the user, which a command prints and the HTTP API returns.
pub type Warn<'a> = &'a mut (dyn FnMut(String) + Send);

/// One bash word, on one line and with nothing in it that a terminal would act on.
pub fn shell_word(text: &str) -> String {
    match shlex::try_quote(text) {
        Ok(quoted) if safe(text) == text => quoted.into_owned(),
        _ => format!("$'{}'", text.as_bytes().escape_ascii()),
    }
}
