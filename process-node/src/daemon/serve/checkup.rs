//! Gathers facts for `apollo doctor`. It judges none of them.

use std::io::Write;
use std::net::SocketAddr;

use apollo_shared::model::resources::Bytes;
use apollo_shared::transport::Endpoint;
use apollo_shared::wire::client::checkup::{Checkup, MachineFacts};
use apollo_shared::wire::client::rpc::Refusal;
use rustix::process::{Resource, getrlimit};

use crate::daemon::{Home, Host};
use crate::store::blocking;

/// The numbers by which `statfs` names NFS, SMB in three forms, Lustre, GPFS, CephFS and BeeGFS.
const NETWORK_FILE_SYSTEMS: [u32; 8] =
    [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x0bd0_0bd0, 0x4750_4653, 0x00c3_6400, 0x1983_0326];

/// Describes the machine, as this process finds it.
pub fn examine(home: &Home) -> MachineFacts {
    let written = tempfile::tempfile_in(home.path()).and_then(|mut file| file.write_all(b"x").and(file.sync_all()));
    let disk = rustix::fs::statvfs(home.path()).ok().filter(|disk| disk.f_blocks > 0);
    let kind = rustix::fs::statfs(home.path()).map(|found| found.f_type as u32);
    let path = std::env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    MachineFacts {
        home: home.path().display().to_string(),
        unwritable: written.err().map(|error| error.to_string()),
        free: disk.map(|disk| Bytes(disk.f_bavail.saturating_mul(disk.f_frsize))),
        is_on_network: kind.is_ok_and(|kind| NETWORK_FILE_SYSTEMS.contains(&kind)),
        open_files: getrlimit(Resource::Nofile).maximum,
        processes: getrlimit(Resource::Nproc).current,
        has_bash: std::env::split_paths(&path).any(|folder| folder.join("bash").is_file()),
    }
}

/// Describes this host, and tries to reach `dial`. It dials from a new port, which no firewall can take for an answer
/// to earlier traffic.
pub(crate) async fn of(host: &Host, dial: Option<SocketAddr>) -> Result<Box<Checkup>, Refusal> {
    let unreached = match dial {
        Some(address) => Endpoint::visit(address, &host.token).await.err().map(|error| error.to_string()),
        None => None,
    };
    let (home, no_cgroup) = (host.home.clone(), host.no_cgroup.clone());
    let machine = blocking(move || Ok(examine(&home))).await?;
    Ok(Box::new(Checkup {
        version: env!("CARGO_PKG_VERSION").into(),
        unreached,
        machine,
        no_cgroup,
        no_images: host.no_images.clone(),
    }))
}
