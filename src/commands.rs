//! The subcommands of `apollo`: each reads its flags, calls `client`, and prints.

pub mod args;
mod cluster;
mod inspect;
mod setup;
mod work;

use anyhow::Result;
use apollo_process_node::daemon::Home;

use self::args::{Cli, Command};
use self::cluster::{doctor, down, groups, hosts, operate, pools, restart, up};
use self::inspect::{accuracy, dashboard, jobs, logs, tasks, trace, why};
use self::work::{control, get, plan, run, shell, simulate, submit};
use crate::client::{Client, Site, local};
use crate::output::{status, usage};
use crate::{launch, python, slurm};

pub async fn dispatch(cli: Cli) -> Result<u8> {
    let home_path = || cli.home.clone().map_or_else(local::default_home, Ok);
    let home = || Home::open(&home_path()?).map_err(usage);
    // An empty APOLLO_CLUSTER counts as not set. An empty --cluster is a mistake, and must not run the work here.
    if cli.cluster.as_deref() == Some("") && std::env::var_os("APOLLO_CLUSTER").is_none_or(|set| !set.is_empty()) {
        return Err(usage("--cluster needs the address of a host"));
    }
    let cluster = cli.cluster.as_deref().filter(|cluster| !cluster.is_empty());
    let site = || Site::new(home()?, cluster);
    let client = async || Client::connect(&site()?).await;
    let local = || match cluster {
        Some(_) => {
            Err(usage("this command is about this machine's own daemon; drop --cluster, and unset APOLLO_CLUSTER"))
        }
        None => home(),
    };
    let json = cli.json;
    match cli.command {
        Command::Up(args) if args.temporary && args.stay.is_none() && args.ssh.is_empty() && cluster.is_none() => {
            match up::temporary::start_anew(&args)? {}
        }
        Command::Up(args) => return Box::pin(up::up(local()?, args, json)).await,
        Command::Run(args) => return run::run(&site()?, args, json).await,
        Command::Apply(args) => return work::apply::apply(&site()?, args, json).await,
        Command::Wait { job } => return run::wait(&mut client().await?, job, json).await,
        Command::Shell(args) => return shell::shell(client().await?, &args).await,
        Command::Spread { count, argv } => return launch::spread(count, argv),
        Command::Doctor(args) => return doctor::doctor(&home_path()?, cluster, &args, json).await,
        Command::Agent => python::serve(site()).await,
        Command::Init { file } => setup::init(&file, json),
        Command::Shims { dir } => slurm::install(&dir, json),
        Command::Unit { system, flags } => setup::unit(&local()?, system, &flags),
        Command::Completions { shell } => setup::completions(shell),
        Command::Man { dir } => setup::man(&dir),
        Command::Down { now } => down::down(&Site::new(local()?, None)?, now).await,
        Command::Restart => restart::restart(&Site::new(local()?, None)?, json).await,
        Command::Token => up::token(&local()?, json),
        Command::Drain { host } => operate::drain(&mut client().await?, &host, true).await,
        Command::Undrain { host } => operate::drain(&mut client().await?, &host, false).await,
        Command::Label { host, labels } => operate::label(&mut client().await?, &host, labels).await,
        Command::Services => inspect::services::services(&mut client().await?, json).await,
        Command::Forget { host } => operate::forget(&mut client().await?, &host).await,
        Command::Group(command) => groups::run(&mut client().await?, command, json).await,
        Command::Pool(command) => pools::run(&site()?, cluster.is_some(), command, json).await,
        Command::Retention { age, jobs } => operate::retention(&site()?, age, jobs, json).await,
        Command::Backup { file } => operate::backup(&site()?, &file, json).await,
        Command::Restore { file } => operate::recover(local()?, Some(&file), false, json).await,
        Command::Recover { force } => operate::recover(local()?, None, force, json).await,
        Command::Submit(args) => submit::submit(&site()?, &args, json).await,
        Command::Plan(args) => plan::plan(site().ok(), &args, json).await,
        Command::Simulate(options) => simulate::simulate(&options, json),
        Command::Get { job, dir, step } => get::get(&mut client().await?, job, &dir, &step, json).await,
        Command::Cancel { jobs, task } if task.is_empty() => control::cancel(&mut client().await?, &jobs, json).await,
        Command::Cancel { jobs, task } => control::cancel_tasks(&mut client().await?, &jobs, &task, json).await,
        Command::Hold { jobs } => control::hold(&mut client().await?, &jobs, true, json).await,
        Command::Release { jobs } => control::hold(&mut client().await?, &jobs, false, json).await,
        Command::Update(args) => control::update(&mut client().await?, args, json).await,
        Command::Top { host, limit, once } => {
            inspect::usage::top(&mut client().await?, host.as_deref(), limit, once, json).await
        }
        Command::Usage { by, since } => inspect::usage::usage(&mut client().await?, by, since.as_deref(), json).await,
        Command::Jobs(args) => jobs::jobs(&mut client().await?, &args, json).await,
        Command::Retry { job, as_submitted } => control::retry(&mut client().await?, job, as_submitted, json).await,
        Command::Status { job } => jobs::status(&mut client().await?, job, json).await,
        Command::Tasks { job, state } => tasks::tasks(&mut client().await?, job, state, json).await,
        Command::Logs(args) => logs::logs(&mut client().await?, &args, json).await,
        Command::Hosts { matrix } => hosts::hosts(&mut client().await?, matrix, json).await,
        Command::Accuracy { job, by } => accuracy::accuracy(&mut client().await?, job, by, json).await,
        Command::Why { job, task } => why::why(&mut client().await?, job, task.as_deref(), json).await,
        Command::Trace { job } => trace::trace(&mut client().await?, job).await,
        Command::Dashboard(args) => dashboard::dashboard(&site()?, &args, json).await,
    }
    .map(|()| status::DONE)
}
