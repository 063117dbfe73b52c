//! Real daemons on loopback, with a slow, distant or lossy link between each two.
//!
//! Each host advertises a port of this process in place of its own. What host A sends to B's stand-in port is passed on to B
//! from A's, once the link would have brought it. So no privilege is needed, and no kernel module.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::net::sockopt::set_socket_recv_buffer_size;
use serde_json::Value;

/// Ethernet's 1,500 bytes hold a payload of this size, after IP's and UDP's headers.
const LARGEST_PAYLOAD: usize = 1_472;
const HEADERS: usize = 28;
const MOST_IN_FLIGHT: usize = 1 << 16;

/// Each direction has these by itself.
#[derive(Clone, Copy)]
pub struct Link {
    pub bits_a_second: f64,
    pub delay: Duration,
    /// The share of packets that are lost by chance.
    pub loss: f64,
    /// A packet that would have to queue for longer is dropped.
    pub buffer: Duration,
    /// All that is sent to a host goes through one such link, and not through one for each sender.
    pub is_shared: bool,
}

pub struct FarCluster {
    binary: PathBuf,
    dir: tempfile::TempDir,
    daemons: Vec<Child>,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    is_over: AtomicBool,
    sent: AtomicU64,
    overflowed: AtomicU64,
}

fn free_socket() -> Result<UdpSocket> {
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    set_socket_recv_buffer_size(&socket, 4 << 20)?;
    socket.set_read_timeout(Some(Duration::from_millis(200)))?;
    Ok(socket)
}

/// Carries what any host sends to host `to`.
fn carry(link: Link, hosts: Arc<[(SocketAddr, UdpSocket)]>, to: usize, state: Arc<State>) {
    let start_wire = |from: usize| {
        let ((wire, packets), hosts) = (mpsc::sync_channel::<(Instant, Vec<u8>)>(MOST_IN_FLIGHT), hosts.clone());
        std::thread::spawn(move || {
            for (due, packet) in packets {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                let _ = hosts[from].1.send_to(&packet, hosts[to].0);
            }
        });
        wire
    };
    let (wires, mut rng) = (Vec::from_iter((0..hosts.len()).map(start_wire)), fastrand::Rng::new());
    let (mut packet, mut queues) = ([0; LARGEST_PAYLOAD + 1], vec![Instant::now(); hosts.len()]);
    while !state.is_over.load(Ordering::Relaxed) {
        let Ok((length @ ..=LARGEST_PAYLOAD, sender)) = hosts[to].1.recv_from(&mut packet) else { continue };
        let Some(from) = hosts.iter().position(|host| host.0 == sender) else { continue };
        let (now, busy_until) = (Instant::now(), &mut queues[if link.is_shared { 0 } else { from }]);
        state.sent.fetch_add(length as u64, Ordering::Relaxed);
        if *busy_until > now + link.buffer {
            state.overflowed.fetch_add(length as u64, Ordering::Relaxed);
        } else {
            *busy_until =
                now.max(*busy_until) + Duration::from_secs_f64((8 * (length + HEADERS)) as f64 / link.bits_a_second);
            if rng.f64() >= link.loss {
                let _ = wires[from].try_send((*busy_until + link.delay, packet[..length].to_vec()));
            }
        }
    }
}

impl FarCluster {
    /// The hosts are named `h0`, `h1` and so on.
    pub fn start(binary: &Path, link: Link, count: usize, cpus: u32) -> Result<Self> {
        let ports = |_| Ok((free_socket()?, free_socket()?));
        let pairs = (0..count).map(ports).collect::<Result<Vec<_>>>()?;
        let with_address = |(own, stand_in): (UdpSocket, _)| Ok((own.local_addr()?, stand_in));
        let hosts: Arc<[_]> = pairs.into_iter().map(with_address).collect::<Result<_>>()?;
        let mut cluster =
            Self { binary: binary.into(), dir: tempfile::tempdir()?, daemons: Vec::new(), state: Arc::default() };
        std::fs::create_dir(cluster.work())?;
        for to in 0..count {
            let (hosts, state) = (hosts.clone(), cluster.state.clone());
            std::thread::spawn(move || carry(link, hosts, to, state));
        }
        for (number, (own, stand_in)) in hosts.iter().enumerate() {
            let mut up = cluster.command(number);
            up.args(["up", "--tethered", "--http=off", &format!("--cpus={cpus}"), &format!("--name=h{number}")]);
            up.args([format!("--listen={own}"), format!("--advertise={}", stand_in.local_addr()?)]);
            if number > 0 {
                up.arg(format!("--join={}", hosts[0].1.local_addr()?));
                up.env("APOLLO_TOKEN", cluster.output(&["token"])?.trim());
            }
            let daemon = cluster.daemons.push_mut(up.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
            let greeting = daemon.stdout.take().and_then(|out| BufReader::new(out).lines().next());
            greeting.context("a daemon did not start")??;
        }
        Ok(cluster)
    }

    /// The share of all bytes so far that a full buffer has dropped. Other users of the link would lose as much.
    pub fn overflow(&self) -> f64 {
        self.state.overflowed.load(Ordering::Relaxed) as f64 / self.state.sent.load(Ordering::Relaxed) as f64
    }

    pub fn work(&self) -> PathBuf {
        self.dir.path().join("work")
    }

    fn command(&self, host: usize) -> Command {
        let mut command = Command::new(&self.binary);
        command.env("APOLLO_HOME", self.dir.path().join(host.to_string())).env("APOLLO_LOG", "warn,openraft=off");
        command.current_dir(self.work());
        command
    }

    fn output(&self, args: &[&str]) -> Result<String> {
        let output = self.command(0).args(args).output()?;
        ensure!(output.status.success(), "apollo {args:?} failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Runs a command on the first host and parses what it prints, so `args` must ask for JSON.
    pub fn apollo(&self, args: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.output(args)?)?)
    }
}

impl Drop for FarCluster {
    fn drop(&mut self) {
        self.daemons.iter_mut().rev().for_each(|daemon| _ = daemon.wait());
        self.state.is_over.store(true, Ordering::Relaxed);
    }
}
