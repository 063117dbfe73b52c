//! Hosts, groups, and the cluster as a whole.

use crate::client::cluster::{running, usage};
use crate::http::error::Error;
use crate::output::json::{Payer, Running, Usage};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::wire::client::overview::{self, HostQuery, Needle, Overview};
use apollo_shared::wire::client::rpc::{GetGroups, GetOverview, ListActiveJobs, SearchHosts};
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::http::{HeaderMap, Uri};
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::page::Page;
use crate::http::error::Result;
use crate::http::{Access, App};
use crate::output::json::Service;
use crate::output::json::{Group, Host, HostState, Pool, Time};

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum HostOrder {
    #[default]
    Joined,
    /// The longest wait for one CPU first.
    Wait,
    /// The fullest first.
    Use,
    /// The oldest report first.
    Age,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Filter {
    state: Option<HostState>,
    /// A part of the name, or of a label as `key=value`, in either case.
    #[serde(default)]
    search: String,
    #[serde(default)]
    order: HostOrder,
}

/// List hosts, as the one that answers sees them.
#[utoipa::path(get, path = "/hosts", params(Filter, Page),
    responses((status = 200, description = "A page.", body = [Host], headers(("Link" = String), ("X-Total-Count" = u64)))))]
pub(super) async fn list_hosts(
    State(server): App,
    uri: Uri,
    Query(filter): Query<Filter>,
    Query(page): Query<Page>,
) -> Result<(HeaderMap, Json<Vec<Host>>)> {
    let state = filter.state.map(|state| match state {
        HostState::Up => overview::HostState::Up,
        HostState::Draining => overview::HostState::Draining,
        HostState::Down => overview::HostState::Down,
    });
    let order = match filter.order {
        HostOrder::Joined => overview::HostOrder::Joined,
        HostOrder::Wait => overview::HostOrder::Wait,
        HostOrder::Use => overview::HostOrder::Use,
        HostOrder::Age => overview::HostOrder::Age,
    };
    let (offset, limit) = (page.offset as usize, page.limit()?);
    let query = HostQuery { is_brief: false, text: Needle::new(&filter.search), state, order, offset, limit };
    let (hosts, total) = server.client().await?.call(SearchHosts { query }).await?;
    Ok((page.headers(&uri, hosts.len(), total), Json(hosts.iter().map(Host::from).collect())))
}

/// List pools, with their hosts and what holds them back.
#[utoipa::path(get, path = "/pools", responses((status = 200, description = "All pools.", body = [Pool])))]
pub(super) async fn list_pools(State(server): App) -> Result<Json<Vec<Pool>>> {
    Ok(Json(crate::client::pools::list_as_heard(&mut server.client().await?).await?))
}

/// List the services of the jobs that have not ended, with their replicas.
#[utoipa::path(get, path = "/services", responses((status = 200, description = "All services.", body = [Service])))]
pub(super) async fn list_services(State(server): App) -> Result<Json<Vec<Service>>> {
    Ok(Json(crate::client::services::list(&mut server.client().await?).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct RunningQuery {
    /// Only on the host of this name.
    host: Option<String>,
    #[param(minimum = 1, maximum = 1000, default = 100)]
    limit: Option<usize>,
}

/// List the running tasks that use the most CPU, as their hosts see them.
#[utoipa::path(get, path = "/running", params(RunningQuery), responses((status = 200, description = "The tasks.", body = Running)))]
pub(super) async fn list_running(State(server): App, Query(query): Query<RunningQuery>) -> Result<Json<Running>> {
    let limit = super::page::limit(query.limit)?;
    Ok(Json(running::list(&mut server.client().await?, query.host.as_deref(), limit).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct UsageQuery {
    #[serde(default)]
    by: Payer,
    /// A span such as `7d`, or a date or a time.
    #[param(example = "7d")]
    since: Option<String>,
}

/// Add up what the retained jobs have reserved and used.
#[utoipa::path(get, path = "/usage", params(UsageQuery), responses((status = 200, description = "The largest first.", body = [Usage])))]
pub(super) async fn list_usage(State(server): App, Query(query): Query<UsageQuery>) -> Result<Json<Vec<Usage>>> {
    let mut client = server.client().await?;
    let since = query.since.as_deref().map(usage::since).transpose();
    let since = since.map_err(|reason| Error::new(StatusCode::BAD_REQUEST, reason))?.unwrap_or_default();
    Ok(Json(usage::list(&mut client, query.by, since).await?))
}

/// List groups, with their quotas and their use.
#[utoipa::path(get, path = "/groups", params(Page),
    responses((status = 200, description = "A page, the largest share first.", body = [Group], headers(("Link" = String), ("X-Total-Count" = u64)))))]
pub(super) async fn list_groups(
    State(server): App,
    uri: Uri,
    Query(page): Query<Page>,
) -> Result<(HeaderMap, Json<Vec<Group>>)> {
    let mut all = server.client().await?.call(GetGroups {}).await?.groups;
    all.sort_by(|a, b| b.dominant_share.total_cmp(&a.dominant_share));
    let groups: Vec<_> = all.iter().skip(page.offset as usize).take(page.limit()?).map(Group::from).collect();
    Ok((page.headers(&uri, groups.len(), all.len()), Json(groups)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Past {
    /// How far back `history` goes. A daemon keeps a day, from its start.
    #[serde(default)]
    history_s: u64,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Cluster {
    hosts_up: u32,
    hosts_draining: u32,
    hosts_down: u32,
    /// Null while the host that answers hears from none.
    ledger_leader: Option<String>,
    ledger_voters: u32,
    now: Use,
    /// Use over time, oldest first: at most a few hundred points, each the average of an interval.
    history: Vec<Use>,
}

/// Sums over the hosts that are up.
#[derive(Serialize, ToSchema)]
struct Use {
    at: Time,
    cpus: Shares,
    mem_bytes: Shares,
    running: f64,
    /// On hosts.
    queued: f64,
}

/// What there is, and what tasks asked for. Opportunistic tasks may have what regular ones leave unused, so the two may
/// come to more than the capacity.
#[derive(Serialize, ToSchema)]
struct Shares {
    capacity: f64,
    regular: f64,
    opportunistic: f64,
    /// The sum of what no task has asked for on each host.
    idle: f64,
}

impl From<overview::Use> for Use {
    fn from(overview::Use { at, cpus, mem, tasks: [running, queued] }: overview::Use) -> Self {
        let shares =
            |[capacity, regular, opportunistic, idle]: [f64; 4]| Shares { capacity, regular, opportunistic, idle };
        Self { at: Time(at), cpus: shares(cpus), mem_bytes: shares(mem), running, queued }
    }
}

/// Show the cluster's size and use. It needs no ledger.
#[utoipa::path(get, path = "/cluster", params(Past), responses((status = 200, description = "As the host that answers sees it.", body = Cluster)))]
pub(super) async fn get_cluster(State(server): App, Query(past): Query<Past>) -> Result<Json<Cluster>> {
    let reply = server.client().await?.call(GetOverview { span: Micros::from_secs(past.history_s) }).await?;
    let Overview { hosts: [hosts_up, hosts_draining, hosts_down], leader, voters, now, history } = reply;
    let (now, history) = (now.into(), history.into_iter().map(Use::from).collect());
    Ok(Json(Cluster {
        hosts_up,
        hosts_draining,
        hosts_down,
        ledger_leader: leader,
        ledger_voters: voters,
        now,
        history,
    }))
}

#[derive(Serialize, ToSchema)]
pub(super) struct Unfinished {
    jobs: u64,
    /// Their tasks that have not started, whether ready or not.
    waiting_tasks: u64,
}

/// Count the work that is left.
#[utoipa::path(get, path = "/backlog", responses((status = 200, description = "Of the jobs that have not ended.", body = Unfinished)))]
pub(super) async fn get_backlog(State(server): App) -> Result<Json<Unfinished>> {
    let active = server.client().await?.call(ListActiveJobs { since: Moment(u64::MAX) }).await?;
    let waiting = active.iter().filter(|job| !job.state.has_ended()).map(|job| u64::from(job.progress.tasks.waiting()));
    Ok(Json(Unfinished { jobs: waiting.clone().count() as u64, waiting_tasks: waiting.sum() }))
}

#[derive(Serialize, ToSchema)]
pub(super) struct Session {
    /// The host that answers.
    host: String,
    version: &'static str,
    read_only: bool,
    /// It can do the same. Unless that is only to look, it ends when this server stops, so it is safer to keep.
    token: String,
}

/// Say who answers, and what the token may do.
#[utoipa::path(get, path = "/session", responses((status = 200, description = "The token is good.", body = Session)))]
pub(super) async fn get_session(State(server): App, Extension(access): Extension<Access>) -> Result<Json<Session>> {
    let host = server.client().await?.identity.host.profile.name;
    let token = server.guard.session_token(access)?;
    Ok(Json(Session { host, version: env!("CARGO_PKG_VERSION"), read_only: access == Access::Look, token }))
}
