//! Hosts that share nothing but a network: each has its own network namespace, name and files.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use super::host::Host;
use super::process::run;
use super::skip;

/// Keeps namespaces alive until its standard input closes.
pub struct Holder(pub Child);

impl Holder {
    /// `enter` makes the namespaces, and `setup` then runs in them.
    pub fn new(enter: &[&str], setup: &str) -> Option<Self> {
        let script = format!("PATH=$PATH:/usr/sbin:/sbin; {setup}; echo ready; exec cat");
        let mut command = Command::new(enter[0]);
        command.args(&enter[1..]).args(["sh", "-ec", &script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut holder = Self(command.spawn().ok()?);
        BufReader::new(holder.0.stdout.take()?).lines().next()?.ok().map(|_| holder)
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

/// A bridge with no way out, and hosts on it. Each host's name resolves to 127.0.1.1, and none has a default route.
pub fn isolated_hosts<const N: usize>() -> Option<([Host; N], Vec<Holder>)> {
    let bridge = "ip link add switch type bridge; ip link set switch up";
    let Some(switch) = Holder::new(&["unshare", "--map-root-user", "--net"], bridge) else {
        return skip("this test needs `ip`, `unshare` and unprivileged user namespaces");
    };
    let (hub, mut holders) = (switch.0.id().to_string(), vec![switch]);
    let mut number = 0;
    let hosts = [(); N].map(|()| {
        number += 1;
        let mut host = Host::new();
        let (root, work) = (host.dir.parent().unwrap().display(), host.dir.display());
        let setup = format!(
            "hostname node{number}; mount -t tmpfs private '{root}'; mkdir '{work}'
            printf '127.0.0.1 localhost\\n127.0.1.1 node{number}\\n' > '{root}/hosts'; mount --bind '{root}/hosts' /etc/hosts
            ip link add eth0 type veth peer name port{number} netns {hub}
            nsenter -t {hub} -n ip link set port{number} master switch up
            ip addr add 10.77.0.{number}/24 dev eth0; ip link set eth0 up; ip link set lo up"
        );
        let enter = ["nsenter", "-t", &hub, "-U", "--preserve-credentials", "unshare", "--net", "--mount", "--uts"];
        let pid = holders.push_mut(Holder::new(&enter, &setup).unwrap()).0.id().to_string();
        let wrapper = ["nsenter", "-t", &pid, "-U", "--preserve-credentials", "-n", "-m", "-u", "env", "-C"];
        host.wrapper = wrapper.into_iter().map(String::from).chain([work.to_string()]).collect();
        host
    });
    Some((hosts, holders))
}

pub fn nft(host: &Host, rules: &str) -> bool {
    run(host.program("sh").args(["-c", r#"PATH=$PATH:/usr/sbin:/sbin nft "$0""#, rules])).code == 0
}

/// A host with no daemon, whose home is a file system of its own of this `size`, such as `12m`.
pub fn host_with_disk(size: &str) -> Option<(Host, Holder)> {
    let mut host = Host::new();
    std::fs::create_dir(&host.home).unwrap();
    let mount = format!("mount -t tmpfs -o size={size} small '{}'", host.home.display());
    let holder = with_own_mounts(&mut host, &mount)?;
    Some((host, holder))
}

/// Makes the host run its commands in a mount namespace that the script `setup` has prepared.
pub fn with_own_mounts(host: &mut Host, setup: &str) -> Option<Holder> {
    let holder = Holder::new(&["unshare", "--map-root-user", "--mount"], setup)
        .or_else(|| skip("this test needs `unshare` and unprivileged user namespaces"))?;
    let (pid, dir) = (holder.0.id().to_string(), host.dir.to_str().unwrap());
    host.wrapper =
        ["nsenter", "-t", &pid, "-U", "--preserve-credentials", "-m", "env", "-C", dir].map(String::from).into();
    Some(holder)
}
