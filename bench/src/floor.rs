//! The floor under every scheduler: starting a process and waiting for it, and nothing else.

use std::ffi::{CStr, CString};
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use anyhow::{Result, anyhow, ensure};

/// Runs `program` `count` times, from `threads` threads that each wait for one run before the next.
pub fn spawn_loop(program: &str, count: usize, threads: usize) -> Result<Duration> {
    let program = CString::new(program)?;
    let assignments = std::env::vars_os().map(|(name, value)| [name.into_vec(), value.into_vec()].join(&b'='));
    let env = assignments.map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let (started, start) = (AtomicUsize::new(0), Instant::now());
    let work = || {
        let env: Vec<_> = env.iter().map(|both| both.as_ptr().cast_mut()).chain([ptr::null_mut()]).collect();
        while started.fetch_add(1, Ordering::Relaxed) < count {
            run_once(&program, &env)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().unwrap_or_else(|_| Err(anyhow!("a thread panicked"))))
    })?;
    Ok(start.elapsed())
}

pub fn xargs_sleep(count: usize, seconds: &str, at_once: u32) -> Result<Duration> {
    let start = Instant::now();
    let mut xargs =
        Command::new("xargs").args(["-n1", &format!("-P{at_once}"), "sleep"]).stdin(Stdio::piped()).spawn()?;
    xargs.stdin.take().map(|mut input| input.write_all(format!("{seconds}\n").repeat(count).as_bytes())).transpose()?;
    ensure!(xargs.wait()?.success(), "xargs failed");
    Ok(start.elapsed())
}

fn run_once(program: &CStr, env: &[*mut libc::c_char]) -> Result<()> {
    let (argv, mut pid, mut status) = ([program.as_ptr().cast_mut(), ptr::null_mut()], 0, -1);
    // SAFETY: `argv` and `env` end in null, and their strings outlive the calls.
    unsafe {
        if libc::posix_spawn(&mut pid, program.as_ptr(), ptr::null(), ptr::null(), argv.as_ptr(), env.as_ptr()) == 0 {
            libc::waitpid(pid, &mut status, 0);
        }
    }
    ensure!(status == 0, "{program:?} did not run");
    Ok(())
}
