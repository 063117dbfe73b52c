//! Gives a task a terminal of its own, and connects the user's to it.
//!
//! Keys travel as the task's standard input, and the screen as its output. Among the keys, [`ESCAPE`] comes before either
//! itself, or any other byte and the four of a window's size. A size comes first of all.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, IsTerminal, PipeReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, Termios, Winsize, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize};

use super::in_background;
use crate::output::usage;

/// UTF-8 has no such byte.
const ESCAPE: u8 = 0xff;
/// How often the window's size is looked at, and before that whether the task has begun to read.
const SIZE_GAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
const START_GAP: Duration = Duration::from_millis(5);
/// What a command has left running may hold its terminal open for ever.
const DRAINING_TIME: Duration = Duration::from_millis(500);

/// The settings of the user's terminal, while it has others.
static SETTINGS: OnceLock<Termios> = OnceLock::new();

/// Gives the user's terminal its settings back. That is done at this process's exit anyway.
pub extern "C" fn restore() {
    if let (Some(settings), Ok(terminal)) = (SETTINGS.get(), File::open("/dev/tty")) {
        let _ = tcsetattr(terminal, OptionalActions::Now, settings);
    }
}

/// Gives the input for a task whose command is run by [`host`]. The terminal stays as it is until that has begun to read,
/// so Ctrl-C still cancels a job that waits.
pub fn capture() -> Result<PipeReader> {
    ensure!(io::stdin().is_terminal(), usage("--pty needs a terminal for its standard input"));
    let (mut terminal, (outlet, mut inlet)) = (File::from(stdin().try_clone_to_owned()?), io::pipe()?);
    let mut pass_on = move || -> io::Result<()> {
        let (mut told, mut keys) = (None, [0; 4_096]);
        loop {
            let size = tcgetwinsize(&terminal).map(|size| [size.ws_row, size.ws_col])?;
            if told.replace(size) != Some(size) {
                inlet.write_all(&[[ESCAPE, 0], size[0].to_le_bytes(), size[1].to_le_bytes()].concat())?;
            }
            if SETTINGS.get().is_none() {
                while rustix::io::ioctl_fionread(&inlet)? > 0 {
                    std::thread::sleep(START_GAP);
                }
                let settings = tcgetattr(&terminal)?;
                let mut raw = SETTINGS.get_or_init(|| settings).clone();
                raw.make_raw();
                // SAFETY: the function takes nothing, and does not unwind.
                unsafe { libc::atexit(restore) };
                tcsetattr(&terminal, OptionalActions::Now, &raw)?;
            }
            if poll(&mut [PollFd::new(&terminal, PollFlags::IN)], Some(&SIZE_GAP))? > 0 {
                let read @ 1.. = terminal.read(&mut keys)? else { return Ok(()) };
                inlet.write_all(&escaped(&keys[..read]))?;
            }
        }
    };
    in_background(move || _ = pass_on())?;
    Ok(outlet)
}

fn escaped(keys: &[u8]) -> Vec<u8> {
    keys.iter().flat_map(|&key| std::iter::repeat_n(key, 1 + usize::from(key == ESCAPE))).collect()
}

#[derive(Debug, PartialEq)]
enum Typed {
    Keys(Vec<u8>),
    Size(u16, u16),
}

/// `None` at the end of the input.
fn next(input: &mut impl BufRead) -> Option<Typed> {
    let plain = Vec::from_iter(input.fill_buf().ok()?.iter().copied().take_while(|&byte| byte != ESCAPE));
    if !plain.is_empty() {
        input.consume(plain.len());
        return Some(Typed::Keys(plain));
    }
    let mut pair = || {
        let mut bytes = [0; 2];
        input.read_exact(&mut bytes).ok().map(|()| bytes)
    };
    match pair()? {
        [_, ESCAPE] => Some(Typed::Keys(vec![ESCAPE])),
        _ => Some(Typed::Size(u16::from_le_bytes(pair()?), u16::from_le_bytes(pair()?))),
    }
}

/// Runs a command on a new terminal, and gives its status.
pub(super) fn host(words: Vec<OsString>) -> Result<u8> {
    let (program, arguments) = words.split_first().context("give a command to run")?;
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut master = File::from(openpt(flags).context("cannot make a terminal")?);
    unlockpt(&master)?;
    let slave = rustix::fs::open(
        ptsname(&master, Vec::new())?,
        OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let mut screen = master.try_clone()?;
    let mut pass_on = move || match next(&mut io::stdin().lock()) {
        Some(Typed::Keys(keys)) => master.write_all(&keys).is_ok(),
        Some(Typed::Size(ws_row, ws_col)) => {
            tcsetwinsize(&master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).is_ok()
        }
        None => false,
    };
    pass_on();
    let mut command = Command::new(program);
    command.args(arguments).stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave);
    // SAFETY: both calls are async-signal-safe.
    unsafe {
        command.pre_exec(|| Ok(rustix::process::setsid().and_then(|_| rustix::process::ioctl_tiocsctty(stdin()))?))
    };
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
            super::complain("apollo", &anyhow::anyhow!("cannot start {}: {error}", program.display()));
            return Ok(status);
        }
    };
    drop(command);
    in_background(move || {
        while pass_on() {}
        // The user has gone, and closing the terminal hangs up on the command.
        std::process::exit(1)
    })?;
    let (shown, has_shown) = mpsc::channel::<()>();
    let mut output = File::from(rustix::stdio::stdout().try_clone_to_owned()?);
    in_background(move || drop((io::copy(&mut screen, &mut output), shown)))?;
    let status = child.wait()?;
    let _ = has_shown.recv_timeout(DRAINING_TIME);
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_keys_arrive_as_typed_around_a_size(keys in prop::collection::vec(prop_oneof![Just(ESCAPE), any::<u8>()], 0..40)) {
            let sent = [escaped(&keys), vec![ESCAPE, 0, 0xff, 0, 80, 0], escaped(&keys)].concat();
            let (mut input, mut halves) = (io::BufReader::with_capacity(3, &sent[..]), vec![Vec::new()]);
            while let Some(typed) = next(&mut input) {
                match typed {
                    Typed::Keys(more) => halves.last_mut().unwrap().extend(more),
                    size => {
                        prop_assert_eq!(size, Typed::Size(255, 80));
                        halves.push(Vec::new())
                    }
                }
            }
            prop_assert_eq!(halves, [keys.clone(), keys]);
        }
    }
}
