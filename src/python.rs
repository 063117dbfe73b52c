//! The agent of a Python executor: the process that `apollo_batch` starts, and speaks to on its stdin and stdout.
//!
//! This is its I/O. [`Agent`] makes its decisions.

mod functions;
mod line;
mod spool;

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use apollo_job_manager::agent::{Agent, Effect, Front, NodeId};
use apollo_shared::codec::{PYTHON, WIRE};
use apollo_shared::model::estimate::StepHistory;
use apollo_shared::model::files::Digest;
use apollo_shared::model::ids::{JobId, JobKey};
use apollo_shared::stored::record::{JobRecord, JobState};
use apollo_shared::stored::spec::Step;
use apollo_shared::transport::{Frames, frame_as, random_u64};
use apollo_shared::wire::calls::python::{Reply, Request};
use apollo_shared::wire::calls::{Event, Stored, Value};
use apollo_shared::wire::client::rpc::{CancelJob, SubmitJob};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::mpsc;

use self::functions::{Functions, Settings};
use self::spool::Spool;
use crate::client::{Client, Site, submit};

/// What calls print is dropped while the client is this far behind.
const MOST_UNREAD: usize = 16 << 20;
/// Questions that the client has not answered are forgotten beyond this many. Their workers ask again.
const MOST_QUESTIONS: usize = 65_536;
const CANCEL_TIME: Duration = Duration::from_secs(5);

/// What the agent's other tasks have found.
enum News {
    /// A line to the manager is open, and takes these bytes.
    Attached(mpsc::UnboundedSender<Vec<u8>>),
    Events(Vec<Event>),
    Detached,
    Ended(Box<JobRecord>),
    Defined(Front, u64, (String, String), Result<Box<(Step, Option<StepHistory>)>>),
    Hashed(u64, String, Result<Stored>),
    Uploaded(NodeId, Result<Stored>),
    /// A ticket, the client's number for the value, and its file. `None` if no holder has given this version of it.
    Downloaded(u64, u64, Digest, Result<Option<String>>),
}

/// The client's end of the agent.
struct Replies {
    unsent: Vec<u8>,
    sender: mpsc::UnboundedSender<Vec<u8>>,
    unread: Arc<AtomicUsize>,
}

impl Replies {
    fn new(mut pipe: pipe::Sender) -> Self {
        let ((sender, mut queued), unread) = (mpsc::unbounded_channel::<Vec<u8>>(), Arc::new(AtomicUsize::new(0)));
        let count = unread.clone();
        tokio::spawn(async move {
            while let Some(bytes) = queued.recv().await
                && pipe.write_all(&bytes).await.is_ok()
            {
                count.fetch_sub(bytes.len(), Ordering::Relaxed);
            }
        });
        Self { unsent: Vec::new(), sender, unread }
    }

    fn add(&mut self, reply: &Reply) {
        if !matches!(reply, Reply::Printed { .. }) || self.unread.load(Ordering::Relaxed) < MOST_UNREAD {
            let _ = frame_as(PYTHON, reply, &mut self.unsent);
        }
    }

    fn flush(&mut self) {
        if !self.unsent.is_empty() {
            self.unread.fetch_add(self.unsent.len(), Ordering::Relaxed);
            let _ = self.sender.send(std::mem::take(&mut self.unsent));
        }
    }
}

struct Session {
    agent: Agent,
    functions: Functions,
    spool: Arc<Spool>,
    package: Value,
    replies: Replies,
    line: Option<mpsc::UnboundedSender<Vec<u8>>>,
    news: mpsc::Sender<News>,
    /// The workers' questions that the client has, by the ticket that it was given.
    questions: HashMap<u64, (Front, u64)>,
    last_question: u64,
    /// The ticket of the client's request to close.
    closing: Option<u64>,
    has_ended: bool,
}

/// Serves one executor, until its client closes the pipe or dies. `site` fails if the client's settings are wrong.
pub async fn serve(site: Result<Site>) -> Result<()> {
    let input = pipe::Receiver::from_owned_fd(std::io::stdin().as_fd().try_clone_to_owned()?)
        .context("only the package `apollo_batch` runs this command")?;
    let mut replies = Replies::new(pipe::Sender::from_owned_fd(std::io::stdout().as_fd().try_clone_to_owned()?)?);
    let (mut requests, parent) = (Frames::new(input, PYTHON), rustix::process::getppid());
    let Some(Request::Open { ticket, settings, package }) = requests.next().await?.pop() else {
        bail!("the client did not begin by opening its job");
    };
    let (sender, mut news) = mpsc::channel(256);
    let (site, job, functions, spool) = match open(site, &settings).await {
        Ok(opened) => opened,
        Err(error) => {
            replies.add(&Reply::Answer(ticket, Err(format!("{error:#}"))));
            replies.flush();
            return Ok(_ = requests.next::<Request>().await);
        }
    };
    let (id, opened) = (job.id, serde_json::json!({ "job": job.id, "spool": spool.path(), "cpus": functions.cpus }));
    replies.add(&Reply::Answer(ticket, Ok(Value::inline(opened.to_string()))));
    tokio::spawn(line::keep(site.clone(), job, sender.clone()));
    let (agent, line, questions, last_question, closing, has_ended) = Default::default();
    let (spool, package, news_sender) = (Arc::new(spool), Value::inline(package.into_vec()), sender);
    let mut session = Session {
        agent,
        functions,
        spool,
        package,
        replies,
        line,
        news: news_sender,
        questions,
        last_question,
        closing,
        has_ended,
    };
    // A process that the client has forked may keep the pipe open.
    let mut beat = tokio::time::interval(Duration::from_secs(1));
    loop {
        session.flush();
        tokio::select! {
            Some(first) = news.recv() => {
                let more = std::iter::from_fn(|| news.try_recv().ok());
                std::iter::once(first).chain(more).for_each(|news| session.on_news(news));
            }
            said = requests.next() => match said {
                Ok(said) => said.into_iter().for_each(|request| session.on_request(None, request)),
                Err(_) => break,
            },
            _ = beat.tick() => if rustix::process::getppid() != parent { break },
        }
    }
    session.spool.remove();
    if !session.has_ended {
        let _ = tokio::time::timeout(CANCEL_TIME, cancel(&site, id)).await;
    }
    Ok(())
}

async fn open(site: Result<Site>, settings: &str) -> Result<(Site, JobRecord, Functions, Spool)> {
    let (site, settings) = (site?, serde_json::from_str::<Settings>(settings)?);
    let key = JobKey(random_u64()?);
    let mut client = Client::connect(&site).await?;
    client.outlast_faults().await?;
    let (spec, blobs) = settings.stage(&mut client, key).await?;
    let functions = Functions::new(&mut client, settings, &spec).await?;
    let spool = Spool::new(&site, key)?;
    submit::lend_environment(&mut client, key).await?;
    let job = submit::commit(&mut client, &SubmitJob { key, spec, blobs, after: Vec::new() }).await?;
    Ok((site, job, functions, spool))
}

async fn cancel(site: &Site, job: JobId) -> Result<JobRecord> {
    Ok(Client::another(site, CANCEL_TIME).await?.call(CancelJob { job }).await?)
}

impl Session {
    fn spawn(&self, work: impl Future<Output = News> + Send + 'static) {
        let news = self.news.clone();
        tokio::spawn(async move { news.send(work.await).await.is_ok() });
    }

    fn answer(&mut self, front: Front, ticket: u64, answer: Result<Value>) {
        self.agent.reply(front, Reply::Answer(ticket, answer.map_err(|error| format!("{error:#}"))));
    }

    fn on_request(&mut self, front: Front, request: Request) {
        match request {
            Request::Define { ticket, name, options } => {
                let key = self.functions.key(name, options, self.agent.function_count());
                match self.functions.steps.get(&key) {
                    Some(step) => self.answer(front, ticket, Ok(Value::inline(step.to_string()))),
                    None => {
                        let finding = self.functions.find(&key);
                        self.spawn(async move { News::Defined(front, ticket, key, finding.await.map(Box::new)) });
                    }
                }
            }
            Request::Put { id, value: Value::File(path) } if front.is_none() => {
                self.spawn(async move { News::Hashed(id, path.clone(), spool::hash(PathBuf::from(path)).await) })
            }
            Request::Put { id, value } => {
                let is_large = value.stored().is_some();
                self.agent.put(front, id, value);
                is_large.then(|| self.agent.acknowledge(front, id));
            }
            Request::Submit { id, step, is_mapped, needs, bodies } => {
                self.agent.submit(front, (id, step), is_mapped, &needs, bodies)
            }
            Request::Free(ids) if self.agent.knows(front) => {
                ids.into_iter().for_each(|ids| self.agent.free(front, ids))
            }
            Request::Cancel { ticket, is_forced, ids } => self.agent.cancel(front, Some(ticket), is_forced, &ids),
            Request::Fetch { ticket, id, failed } => self.agent.fetch(front, ticket, id, failed),
            Request::Ask { ticket, question } if question.is_empty() => {
                self.answer(front, ticket, Ok(self.package.clone()))
            }
            Request::Ask { ticket, question } => {
                self.last_question += 1;
                self.questions.remove(&self.last_question.wrapping_sub(MOST_QUESTIONS as u64));
                self.questions.insert(self.last_question, (front, ticket));
                self.replies.add(&Reply::Asked { ticket: self.last_question, question });
            }
            Request::Tell { ticket, answer } => {
                if let Some((asker, ticket)) = self.questions.remove(&ticket) {
                    self.answer(asker, ticket, Ok(Value::inline(answer.into_vec())));
                }
            }
            Request::Close { ticket } if front.is_none() => {
                self.closing = Some(ticket);
                self.agent.close();
            }
            Request::Printed { is_stderr, text } => self.replies.add(&Reply::Printed { is_stderr, text }),
            Request::Open { .. } | Request::Close { .. } | Request::Free(_) => {}
        }
    }

    fn on_news(&mut self, news: News) {
        match news {
            News::Attached(line) => {
                self.line = Some(line);
                self.agent.on_attached();
            }
            News::Events(events) => {
                for event in events {
                    if let Some((caller, request)) = self.agent.on_event(event) {
                        self.on_request(Some(caller), request);
                    }
                }
            }
            News::Detached => self.agent.on_detached(),
            News::Ended(job) => self.on_ended(&job),
            News::Defined(front, ticket, key, found) => {
                let step = match (self.functions.steps.get(&key), found) {
                    (Some(&step), _) => Ok(step),
                    (None, found) => {
                        found.and_then(|found| self.agent.define(found.0, found.1).map_err(anyhow::Error::msg))
                    }
                };
                self.functions.steps.extend(step.as_ref().map(|&step| (key, step)));
                self.answer(front, ticket, step.map(|step| Value::inline(step.to_string())));
            }
            News::Hashed(id, path, stored) => {
                let put = stored.map(|stored| self.agent.put_file(id, path, stored));
                self.answer(None, id, put.map(|()| Value::inline([])));
            }
            News::Uploaded(node, stored) => self.agent.on_uploaded(node, stored.map_err(|error| format!("{error:#}"))),
            News::Downloaded(ticket, id, digest, path) => match path.transpose() {
                Some(path) => self.answer(None, ticket, path.map(Value::File)),
                None => self.agent.fetch(None, ticket, id, Some(digest)),
            },
        }
    }

    fn on_ended(&mut self, job: &JobRecord) {
        self.has_ended = true;
        self.agent.on_detached();
        self.spool.disconnect();
        self.functions.disconnect();
        self.closing.into_iter().for_each(|ticket| self.agent.acknowledge(None, ticket));
        let how = if job.state == JobState::Cancelled { "was cancelled" } else { "has ended" };
        let cause = job.cause.as_ref().map_or(String::new(), |cause| format!(": {cause}"));
        self.agent.reply(None, Reply::Broken(format!("job {} {how}{cause}", job.id)));
    }

    fn flush(&mut self) {
        let mut orders = Vec::new();
        for effect in self.agent.take_effects() {
            let spool = || self.spool.clone();
            match effect {
                Effect::Order(order) => _ = frame_as(WIRE, &order, &mut orders),
                Effect::Reply(reply) => self.replies.add(&reply),
                Effect::Upload(node, path, stored) => {
                    let spool = spool();
                    self.spawn(async move { News::Uploaded(node, spool.upload(path, stored).await) });
                }
                Effect::Download { ticket, id, stored } => {
                    let spool = spool();
                    self.spawn(
                        async move { News::Downloaded(ticket, id, stored.digest, spool.download(&stored).await) },
                    );
                }
                Effect::Remove(path) => _ = tokio::task::spawn_blocking(|| std::fs::remove_file(path)),
            }
        }
        self.line.as_ref().filter(|_| !orders.is_empty()).map(|line| line.send(orders));
        self.replies.flush();
    }
}
