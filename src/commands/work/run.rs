//! `run` and `wait`, which stay with a job until it ends.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use apollo_shared::stored::record::JobState;

use super::flags;
use super::submit::prepare;
use crate::client::deliver::{self, note_fetched};
use crate::client::follow::attached::{cancel, cancel_on_interrupt, command_status, feed};
use crate::client::follow::stdin::Stdin;
use crate::client::follow::{Follower, Output, Style};
use crate::client::{Client, Interrupts, JobRef, Site, failure, plan_of, submit};
use crate::commands::args::RunArgs;
use crate::launch::terminal;
use crate::output::{self, ProgressBar, describe, json, status};

pub async fn run(site: &Site, mut args: RunArgs, json: bool) -> Result<u8> {
    if args.pty {
        rustix::stdio::dup2_stdin(terminal::capture()?)?;
        // Another attempt would be given all the keys again.
        args.submit.job.step.once = true;
        if args.submit.job.step.env.iter().all(|(name, _)| name != "TERM") {
            args.submit.job.step.env.extend(std::env::var("TERM").ok().map(|kind| ("TERM".into(), kind)));
        }
    }
    let Some(plan) = flags::compile(&args.submit.job, !args.submit.after.is_empty())? else {
        return flags::no_work(json).map(|()| status::DONE);
    };
    let mut client = Client::connect(site).await?;
    let is_one_command = args.submit.job.file.is_none() && args.submit.job.step.each.is_empty();
    let stdin = is_one_command.then(Stdin::open).flatten();
    let (request, plan) = prepare(&mut client, &plan, &args.submit, (stdin.is_some(), args.pty)).await?;
    // Interrupts are caught before the job exists, so that Ctrl-C cannot leave it running unseen.
    let interrupts = Interrupts::catch()?;
    let job = submit::commit(&mut client, &request).await?;
    let id = job.id;
    tokio::spawn(cancel_on_interrupt(site.clone(), id, interrupts));

    let output = if is_one_command && !json {
        Output::Streamed
    } else if json || args.quiet || args.submit.job.file.is_some() {
        Output::Hidden
    } else {
        Output::Whole
    };
    let is_chatty = !args.quiet && !is_one_command;
    let plan = Arc::new(plan);
    let mut follower = Follower::new(plan.clone(), output, ProgressBar::new(!args.quiet, output == Output::Streamed));
    let tags = args.submit.job.step.each.iter().filter(|_| args.tag).map(|(name, _)| name.clone());
    follower.is_terse = args.pty;
    follower.set_style(Style { keeps_order: args.keep_order, tags: tags.collect() });
    let finish = async {
        let feeding = feed(site, stdin, job.clone(), &plan);
        let (job, ()) = tokio::try_join!(follower.follow(&mut client, job, true), feeding)?;
        let printed = match follower.finish_output(&mut client).await {
            Err(error) if output::is_unwritten(&error) => return Err(error),
            printed => printed,
        };
        terminal::restore();
        let is_reused = job.progress.tasks.reused > 0 && !args.quiet;
        if is_chatty
            || is_reused
            || (job.state != JobState::Succeeded && (!is_one_command || job.cause.is_some()))
            || job.state == JobState::Cancelled
        {
            output::note(describe::outcome(&job));
        }
        let dir = Path::new(&*plan.spec().dir);
        let copied = deliver::copy_all(&mut client, &job, &follower.plan).await?;
        if !copied.is_empty() {
            note_fetched(&mut client, &job).await;
        }
        if let Some(summary) = deliver::summary(&copied, dir).filter(|_| is_chatty) {
            output::note(summary);
        }
        if json {
            output::print_json(&json::Job::new(&mut client, &job, None).await?)?;
        }
        match printed {
            Err(error) if job.state == JobState::Succeeded => return Err(error),
            Err(error) => _ = output::report(&error),
            Ok(()) => {}
        }
        Ok(job.state)
    };
    match finish.await {
        Ok(JobState::Failed) if is_one_command => Ok(command_status(follower.last_ending())),
        Ok(state) => Ok(job_status(state)),
        Err(error) if output::is_closed_pipe(&error) => cancel(site, id).await.and(Err(error)),
        Err(error) => {
            let code = output::report(&error);
            if output::is_unwritten(&error) {
                cancel(site, id).await.map_err(|error| error.context(format!("job {id} may still be running")))?;
            }
            output::note(format_args!("`apollo status {id}` shows where the job stands."));
            Ok(if is_one_command { status::OWN_FAILURE } else { code })
        }
    }
}

pub async fn wait(client: &mut Client, job: JobRef, json: bool) -> Result<u8> {
    let job = client.job(job).await?;
    let mut follower =
        Follower::new(plan_of(client, job.id).await?.into(), Output::Hidden, ProgressBar::new(true, false));
    let job = follower.follow(client, job, false).await?;
    for failure in failure::failures(client, &job, &follower.plan).await? {
        output::note(failure);
    }
    output::note(describe::outcome(&job));
    if let Some(why) = &job.single_copy {
        let (why, id) = (output::safe(why), job.id);
        output::note(format_args!("warning: some results have only one copy: {why}; `apollo get {id}` fetches them"));
    }
    if json {
        output::print_json(&json::Job::new(client, &job, None).await?)?;
    }
    Ok(job_status(job.state))
}

fn job_status(state: JobState) -> u8 {
    if state == JobState::Succeeded { status::DONE } else { status::FAILED }
}
