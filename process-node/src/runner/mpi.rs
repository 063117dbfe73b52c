//! The variables by which MPICH and Open MPI find a gang's hosts, and the way to them.

use std::ffi::OsString;
use std::path::Path;

/// Open MPI has moved its launcher's settings from the first prefix to the second, and renamed `rsh` to `ssh`.
const OPEN_MPI: [(&str, &str); 2] = [("OMPI_MCA_", "rsh"), ("PRTE_MCA_", "ssh")];

pub(super) fn mpi_variables(tools: &Path) -> Vec<(String, OsString)> {
    let path = |name: &str| tools.join(name).into_os_string();
    // Without `HYDRA_ENV` each rank would get the first host's variables, and so the ids of that host's GPUs.
    let hydra =
        [("HYDRA_RMK", "user"), ("HYDRA_BOOTSTRAP", "rsh"), ("HYDRA_ENV", "none")].map(|(name, it)| (name, it.into()));
    let files = [("HYDRA_HOST_FILE", path(super::gang::MPICH_HOSTS)), ("HYDRA_BOOTSTRAP_EXEC", path("apollo-rsh"))];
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
