//! Hosts that share nothing but a network: each has its own network namespace, name and files.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::examples::ONE_LINE_COUNT;
use crate::harness::{Host, noise, run, skip};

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
            echo 127.0.1.1 node{number} > '{root}/hosts'; mount --bind '{root}/hosts' /etc/hosts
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

/// Lines of words, of which some are far more common than others.
fn book(number: usize, length: usize) -> Vec<u8> {
    let mut text = noise(&format!("book {number}"), length);
    text.iter_mut().for_each(|byte| *byte = b"eeeeeeeEtttttTaaaooin     ,.'- \n"[usize::from(*byte % 32)]);
    text.push(b'\n');
    text
}

/// `APOLLO_TEST_TEXT_MB` sets the size of the text.
#[test]
fn three_isolated_hosts_count_words_as_one_pipeline_does() {
    let Some((mut hosts, _namespaces)) = isolated_hosts::<3>() else { return };
    hosts[0].up(&["--listen=:7477", "--cpus=1"]);
    let token = hosts[0].token();
    hosts[1..].iter_mut().for_each(|host| host.join("10.77.0.1", &token, &["--listen=:7477", "--cpus=1"]));
    assert_eq!(hosts.each_ref().map(Host::address), ["10.77.0.1:7477", "10.77.0.2:7477", "10.77.0.3:7477"]);
    hosts.iter().for_each(|host| host.wait_for_hosts(3));

    let (submitter, outside) = (&hosts[1], Host::new());
    let megabytes = std::env::var("APOLLO_TEST_TEXT_MB").map_or(6, |text| text.parse().unwrap());
    outside.write("wordcount.toml", include_str!("../examples/wordcount/wordcount.toml"));
    (0..20).for_each(|number| outside.write(&format!("books/{number}.txt"), book(number, megabytes * 50_000)));
    run(submitter.program("cp").arg("-r").arg(outside.dir.join(".")).arg(".")).exits(0);
    run(hosts[0].program("test").arg("-e").arg(submitter.dir.join("books"))).exits(1);

    submitter.ok(&["run", "wordcount.toml"]);
    let expected = run(outside.program("sh").args(["-c", ONE_LINE_COUNT])).exits(0).stdout;
    assert!(expected.len() > 10_000 && run(submitter.program("cat").arg("counts.txt")).stdout == expected);
    let used: BTreeSet<_> = hosts[2].attempts("1").iter().map(|attempt| attempt["host"].to_string()).collect();
    assert_eq!(Vec::from_iter(used), [r#""node1""#, r#""node2""#, r#""node3""#]);
}
