//! The directory that names a daemon and holds all its state.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use apollo_shared::codec;
use apollo_shared::model::ids::{Boot, HostId, HostKey};
use apollo_shared::stored::record::HostRecord;
use apollo_shared::transport::{Token, random_u64};
use serde::{Deserialize, Serialize};
use tokio::net::{UnixListener, UnixStream};

const MEMBERSHIP: &str = "membership";
const LEDGER: &str = "ledger.redb";
const STORE: &str = "store";
const LOGS: &str = "logs";
const LAST_JOB: &str = "last-job";
const SOCKET: &str = "daemon.sock";
pub(crate) const REAPER_SOCKET: &str = "reaper.sock";

/// What a home remembers of its cluster, in a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Membership {
    pub token: Token,
    pub key: HostKey,
    /// This host's id. `None` until the first join has succeeded.
    pub host: Option<HostId>,
    pub boot: Boot,
    /// Only commands have started a daemon here, never `apollo up`.
    pub private: bool,
    /// The ledger's voters, as last heard.
    pub voters: Vec<HostId>,
    /// Some other hosts, by which to find the ledger.
    pub contacts: Vec<Contact>,
    pub name: Option<String>,
    pub listen: Option<SocketAddr>,
    pub advertise: Option<String>,
    /// Tokens that this home had before, for as long as its ledger may hold secrets that are encrypted with them.
    pub former_tokens: Vec<Token>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    pub id: HostId,
    pub name: String,
    pub address: SocketAddr,
}

impl From<&HostRecord> for Contact {
    fn from(host: &HostRecord) -> Self {
        Self { id: host.id, name: host.profile.name.clone(), address: host.profile.address }
    }
}

impl Membership {
    pub(crate) fn new(token: Token, private: bool) -> io::Result<Self> {
        Ok(Self {
            token,
            key: HostKey(random_u64()?),
            host: None,
            boot: Boot(0),
            private,
            voters: Vec::new(),
            contacts: Vec::new(),
            name: None,
            listen: None,
            advertise: None,
            former_tokens: Vec::new(),
        })
    }

    /// A home that is in no cluster yet takes the token that it is given.
    pub(crate) fn with_token(mut self, given: Option<Token>) -> Self {
        if let Some(given) = given.filter(|given| *given != self.token) {
            self.former_tokens.push(std::mem::replace(&mut self.token, given));
        }
        self
    }

    /// Whether `apollo up` has made this home a host.
    pub fn is_in_cluster(&self) -> bool {
        !self.private && self.host.is_some()
    }
}

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

impl Home {
    /// Opens a home. If there is none, makes the directory, for this user alone.
    pub fn open(path: &Path) -> Result<Self> {
        let shown = path.display();
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
        made.with_context(|| format!("cannot make the home {shown}"))?;
        let path = path.canonicalize().with_context(|| format!("cannot use the home {shown}"))?;
        let meta = path.metadata()?;
        ensure!(
            meta.uid() == rustix::process::geteuid().as_raw(),
            "the home {shown} belongs to another user; choose another with --home"
        );
        // A directory that holds other things is not ours to change. The files are private all the same.
        if meta.mode() & 0o077 != 0 && path.read_dir()?.next().is_none() {
            fs::set_permissions(&path, Permissions::from_mode(0o700))?;
        }
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn daemon_log(&self) -> PathBuf {
        self.0.join("daemon.log")
    }

    pub fn http_secret(&self) -> PathBuf {
        self.0.join("http-secret")
    }

    pub fn last_job(&self) -> PathBuf {
        self.0.join(LAST_JOB)
    }

    pub(crate) fn ledger(&self) -> PathBuf {
        self.0.join(LEDGER)
    }

    pub(crate) fn store(&self) -> PathBuf {
        self.0.join(STORE)
    }

    pub(crate) fn logs(&self) -> PathBuf {
        self.0.join(LOGS)
    }

    /// The folder for sandboxes and other things that last only as long as an attempt or a transfer.
    pub(crate) fn work(&self) -> PathBuf {
        self.0.join("sandboxes.tmp")
    }

    pub(crate) fn software(&self) -> PathBuf {
        self.0.join("software")
    }

    /// The folder in which commands and the daemon build environments.
    pub(crate) fn builds(&self) -> PathBuf {
        self.0.join("builds.tmp")
    }

    pub(crate) fn membership_file(&self) -> PathBuf {
        self.0.join(MEMBERSHIP)
    }

    pub(crate) fn save(&self, membership: &Membership) -> Result<()> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
            file.write_all(&codec::MEMBERSHIP.encode(membership))?;
            file.as_file().sync_all()?;
            file.persist(self.0.join(MEMBERSHIP))?;
            File::open(&self.0)?.sync_all()
        };
        write().with_context(|| format!("cannot write in the home {}", self.0.display()))
    }

    fn places_aside(&self) -> impl Iterator<Item = PathBuf> {
        (1..=10_000).map(|number| self.0.join(format!("private-{number}")))
    }

    /// The homes that [`Self::set_history_aside`] has made.
    pub(crate) fn histories(&self) -> impl Iterator<Item = Self> {
        self.places_aside().filter(|path| path.exists()).map(Self)
    }

    /// Moves the private daemon's jobs into a home of their own, to make way for a cluster's.
    pub(crate) fn set_history_aside(&self) -> Result<PathBuf> {
        let aside = self.places_aside().find(|path| !path.exists()).context("too many private histories")?;
        fs::create_dir(&aside)?;
        for name in [STORE, LOGS, LAST_JOB, LEDGER, MEMBERSHIP].into_iter().filter(|name| self.0.join(name).exists()) {
            fs::rename(self.0.join(name), aside.join(name))?;
        }
        Ok(aside)
    }

    pub(crate) fn lock_file(&self, name: &str) -> Result<File> {
        let path = self.0.join(name);
        let file = File::options().create(true).append(true).mode(0o600).open(&path);
        file.with_context(|| format!("cannot open {}", path.display()))
    }

    /// Locks the home for a daemon. `None` if another has it.
    pub(crate) fn try_lock(&self) -> Result<Option<File>> {
        let file = self.lock_file("daemon.lock")?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).context("cannot lock the home"),
        }
    }

    /// A socket's path may be only 107 bytes long, so it is reached through an open directory.
    fn short_socket_path(&self, name: &str) -> io::Result<(File, String)> {
        let dir = File::open(&self.0)?;
        let path = format!("/proc/self/fd/{}/{name}", dir.as_raw_fd());
        Ok((dir, path))
    }

    pub async fn connect(&self) -> io::Result<UnixStream> {
        self.connect_to(SOCKET).await
    }

    pub(crate) async fn connect_to(&self, socket: &str) -> io::Result<UnixStream> {
        let (_dir, path) = self.short_socket_path(socket)?;
        UnixStream::connect(path).await
    }

    pub(crate) fn listen(&self) -> io::Result<UnixListener> {
        self.listen_on(SOCKET)
    }

    pub(crate) fn listen_on(&self, socket: &str) -> io::Result<UnixListener> {
        let _ = fs::remove_file(self.0.join(socket));
        let (_dir, path) = self.short_socket_path(socket)?;
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok(listener)
    }

    pub(crate) fn remove_socket(&self) {
        let _ = fs::remove_file(self.0.join(SOCKET));
    }
}
