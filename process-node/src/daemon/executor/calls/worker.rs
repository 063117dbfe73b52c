//! One warm Python process, and the named pipes to it. It is killed when this is dropped.
//!
//! The worker has runs on descriptor 3, speaks on 4, and has its agent's replies on 6. Before each call it takes one byte,
//! a *turn*, from 5. So the daemon can take back the rest of a run at any moment, and knows just which calls have begun.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use apollo_shared::codec::PYTHON;
use apollo_shared::model::ids::{AttemptId, JobKey};
use apollo_shared::model::named::NamedResource;
use apollo_shared::model::program::{Program, Run};
use apollo_shared::stored::record::Ending;
use apollo_shared::transport::{Frames, frame_as, random_u64};
use apollo_shared::wire::peer::message::{Dispatch, Work};
use rustix::fs::{CWD, FileType, Mode};
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::spawn_blocking;

use super::output::Output;
use super::{CallRunner, stop_when_idle};
use crate::runner::process::ProcessRunner;
use crate::runner::reaper::protocol::Order;
use crate::runner::{Queued, RunMode, Runner, Signal};

const REDIRECTED: &str = r#"exec "$@" 3<"$0/runs" 4>"$0/said" 5<"$0/turns" 6<"$0/replies" >>"$0/out" 2>>"$0/err""#;

/// Frames for a pipe. They are few, since each is a run or answers something that the worker has asked.
#[derive(Clone)]
pub struct Outbox(mpsc::UnboundedSender<Vec<u8>>);

impl Outbox {
    fn new(mut pipe: pipe::Sender, mut gone: watch::Receiver<()>) -> Self {
        let (sender, mut frames) = mpsc::unbounded_channel::<Vec<u8>>();
        tokio::spawn(async move {
            let writing = async {
                while let Some(bytes) = frames.recv().await
                    && pipe.write_all(&bytes).await.is_ok()
                {}
            };
            // A worker that has died reads nothing more.
            tokio::select! {
                () = writing => {}
                _ = gone.changed() => {}
            }
        });
        Self(sender)
    }

    pub fn send(&self, value: &impl Serialize) {
        let mut bytes = Vec::new();
        if frame_as(PYTHON, value, &mut bytes).is_ok() {
            let _ = self.0.send(bytes);
        }
    }
}

pub struct Worker {
    pub id: AttemptId,
    /// The dispatch that it was started for, without its calls.
    first: Arc<Dispatch>,
    program: Arc<Program>,
    granted: Vec<NamedResource>,
    processes: Arc<ProcessRunner>,
    pub runs: Outbox,
    pub replies: Outbox,
    pub said: Frames<pipe::Receiver>,
    turns: File,
    pub output: Output,
    pub end: oneshot::Receiver<Ending>,
    mode: RunMode,
    /// It has run a call before.
    pub is_used: bool,
    /// Its folder stays for as long as this does, since the values of its last calls may be there.
    _guard: watch::Sender<()>,
}

/// The daemon has both ends of each pipe, so that neither side waits for the other to open it.
fn named_pipe(path: &Path) -> io::Result<File> {
    rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)
}

impl Worker {
    pub fn start(runner: &Arc<CallRunner>, dispatch: &Dispatch, granted: &[NamedResource]) -> io::Result<Self> {
        let id = AttemptId::worker(dispatch.attempt.job, random_u64()?);
        let dir = runner.work.join(id.to_string());
        let started = Self::start_in(runner, dispatch, granted, id, dir.clone());
        started.inspect_err(|_| _ = fs::remove_dir_all(dir))
    }

    fn start_in(
        runner: &Arc<CallRunner>,
        dispatch: &Dispatch,
        granted: &[NamedResource],
        id: AttemptId,
        dir: PathBuf,
    ) -> io::Result<Self> {
        // A worker that does not see its client's directory stays in this one, where a write by a relative path fails.
        let empty = dir.join("empty");
        fs::create_dir(&dir).and_then(|()| DirBuilder::new().mode(0o555).create(&empty))?;
        let [runs, replies] =
            ["runs", "replies"].map(|name| named_pipe(&dir.join(name)).and_then(pipe::Sender::from_file));
        let said = Frames::new(pipe::Receiver::from_file(named_pipe(&dir.join("said"))?)?, PYTHON);
        let (turns, output) = (named_pipe(&dir.join("turns"))?, Output::new(&dir)?);
        let (program, (_guard, mut dropped)) = (dispatch.work.program.clone(), watch::channel(()));
        let [runs, replies] = [runs?, replies?].map(|pipe| Outbox::new(pipe, dropped.clone()));

        let (Run::Argv(argv), Some(folder)) = (&program.run, dir.to_str()) else {
            return Err(io::Error::other("its command is a script, or the path of its home is not UTF-8"));
        };
        let argv = ["sh", "-c", REDIRECTED, folder].map(String::from).into_iter().chain(argv.iter().cloned());
        let env = program.env.iter().cloned().chain([("APOLLO_WORKER".into(), folder.into())]).collect();
        let work = Work {
            program: Arc::new(Program { run: Run::Argv(argv.collect()), env, ..Program::clone(&program) }),
            in_place: Some(format!("{folder}/empty").into()),
            timeout: None,
            run: None,
            inputs: Vec::new(),
            ..dispatch.work.clone()
        };
        let (first, processes) = (Arc::new(Dispatch { attempt: id, work, ..*dispatch }), runner.processes.clone());
        let (running, (ended, end)) =
            (processes.clone().start(first.clone(), granted.into(), Queued::default()), oneshot::channel());
        let own = processes.clone();
        tokio::spawn(stop_when_idle(runner.clone(), id));
        tokio::spawn(async move {
            let Some(finished) = running.await else { return };
            own.order_soon(Order::Forget(vec![id]));
            let _ = ended.send(finished.exit.ending.clone());
            let _ = dropped.changed().await;
            spawn_blocking(move || (finished.remove(), fs::remove_dir_all(dir)));
        });
        let (granted, mode) = (granted.into(), RunMode { class: dispatch.info.class, is_frozen: false });
        let is_used = false;
        Ok(Self {
            id,
            first,
            program,
            granted,
            processes,
            runs,
            replies,
            said,
            turns,
            output,
            end,
            mode,
            is_used,
            _guard,
        })
    }

    pub fn job(&self) -> JobKey {
        self.first.work.key
    }

    pub fn suits(&self, dispatch: &Dispatch, granted: &[NamedResource]) -> bool {
        let (own, work) = (&self.first.work, &dispatch.work);
        (own.key, own.mem_limit, self.first.need.cpus) == (work.key, work.mem_limit, dispatch.need.cpus)
            && self.granted == granted
            && self.program == work.program
    }

    pub fn shares_device(&self, granted: &[NamedResource]) -> bool {
        let shares = |own: &NamedResource| {
            granted.iter().any(|other| own.name == other.name && own.ids.iter().any(|id| other.ids.contains(id)))
        };
        self.granted.iter().any(shares)
    }

    pub fn signal(&self, signal: Signal) {
        self.processes.signal(self.id, signal);
    }

    pub fn set_mode(&mut self, mode: RunMode) {
        if std::mem::replace(&mut self.mode, mode) != mode {
            self.processes.freeze(self.id, mode);
        }
    }

    pub fn give_turns(&mut self, count: usize) -> io::Result<()> {
        self.turns.write_all(&vec![0; count])
    }

    /// Gives how many turns the worker had not taken.
    pub fn take_turns_back(&mut self) -> usize {
        self.turns.read(&mut [0; 4_096]).unwrap_or(0)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.signal(Signal::Preempt);
    }
}
