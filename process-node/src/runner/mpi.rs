//! The variables by which MPICH, Open MPI and PyTorch find a gang's hosts, and the way to them.

use std::ffi::OsString;
use std::path::Path;

pub(super) const GLOO_INTERFACE: &str = "GLOO_SOCKET_IFNAME";
/// Has the value of [`GLOO_INTERFACE`], where that is not the user's choice.
pub(super) const OWN_INTERFACE: &str = "APOLLO_INTERFACE";
/// MPI's launchers. Apollo starts them, to share out the threads among their ranks and to gather the ranks' files.
pub(super) const MPI_LAUNCHERS: [&str; 7] =
    ["mpirun", "mpiexec", "mpirun.mpich", "mpiexec.mpich", "mpiexec.hydra", "mpirun.openmpi", "mpiexec.openmpi"];
/// The file in a task's tools that lists each host with its number of ranks, as `host:4`.
pub const MPICH_HOSTS: &str = "hosts.mpich";
/// Open MPI has moved its launcher's settings from the first prefix to the second, and renamed `rsh` to `ssh`.
const OPEN_MPI: [(&str, &str); 2] = [("OMPI_MCA_", "rsh"), ("PRTE_MCA_", "ssh")];

pub(super) fn function_variable(name: &str) -> String {
    format!("BASH_FUNC_{name}%%")
}

/// A variable of a process in a gang, without what holds only for that gang. `tools` is the gang's folder of those.
pub(super) fn outside_gang(tools: &Path, name: &str, value: OsString) -> Option<OsString> {
    let is_gangs = match name {
        "PATH" => return std::env::join_paths(std::env::split_paths(&value).filter(|folder| folder != tools)).ok(),
        GLOO_INTERFACE => std::env::var_os(OWN_INTERFACE).is_some_and(|own| own == value),
        _ if MPI_LAUNCHERS.into_iter().any(|launcher| function_variable(launcher) == name) => true,
        _ => mpi_variables(tools).iter().any(|(own, _)| own == name),
    };
    (!is_gangs).then_some(value)
}

pub(super) fn mpi_variables(tools: &Path) -> Vec<(String, OsString)> {
    let path = |name: &str| tools.join(name).into_os_string();
    // Without `HYDRA_ENV` each rank would get the first host's variables, and so the ids of that host's GPUs.
    let hydra =
        [("HYDRA_RMK", "user"), ("HYDRA_BOOTSTRAP", "rsh"), ("HYDRA_ENV", "none")].map(|(name, it)| (name, it.into()));
    let files = [("HYDRA_HOST_FILE", path(MPICH_HOSTS)), ("HYDRA_BOOTSTRAP_EXEC", path("apollo-rsh"))];
    let mut all = Vec::from_iter(hydra.into_iter().chain(files).map(|(name, value)| (name.to_owned(), value)));
    for (prefix, agent) in OPEN_MPI {
        let settings = [
            ("plm".to_owned(), agent.into()),
            (format!("plm_{agent}_agent"), path("apollo-rsh")),
            (format!("plm_{agent}_no_tree_spawn"), "1".into()),
            ("ras".into(), "^slurm".into()),
            (format!("{}_default_hostfile", if agent == "rsh" { "orte" } else { "prte" }), path("hosts.openmpi")),
        ];
        all.extend(settings.map(|(name, value)| (format!("{prefix}{name}"), value)));
    }
    // It would bind its ranks to the first cores of each host, whatever other tasks run there.
    let unbound = ["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"];
    all.extend(unbound.map(|name| (name.into(), "none".into())));
    all
}
