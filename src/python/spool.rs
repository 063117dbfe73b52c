//! The folder through which large values pass between a client and the cluster. With a daemon on the same file system,
//! they go by hard links.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use apollo_process_node::store::stamp;
use apollo_shared::model::ids::{HostId, JobKey};
use apollo_shared::model::resources::Bytes;
use apollo_shared::transport::random_u64;
use apollo_shared::wire::calls::Stored;
use apollo_shared::wire::client::rpc::{AdoptFile, LinkFile, Refusal};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::client::submit::inputs;
use crate::client::{Client, Site, holders};

const MOST_TRANSFERS: usize = 4;
/// A transfer is tried this often, a second apart, before its value counts as lost.
const TRIES: usize = 3;

pub struct Spool {
    dir: PathBuf,
    /// Shows that the folder is in use.
    _lock: File,
    site: Site,
    job: JobKey,
    slots: Semaphore,
    idle: Mutex<Vec<Client>>,
}

/// The file as a value, with no holders.
pub async fn hash(path: PathBuf) -> Result<Stored> {
    let hashing = tokio::task::spawn_blocking(move || {
        let file = File::open(path)?;
        Ok(Stored { digest: stamp::digest(&file)?, size: Bytes(file.metadata()?.len()), holders: Vec::new() })
    });
    hashing.await?
}

impl Spool {
    /// Also removes the folders of agents that were killed.
    pub fn new(site: &Site, job: JobKey) -> Result<Self> {
        let all = site.home.path().join("python.tmp");
        for left in fs::read_dir(&all).into_iter().flatten().flatten().map(|entry| entry.path()) {
            if File::open(left.join("lock")).is_ok_and(|lock| lock.try_lock().is_ok()) {
                let _ = fs::remove_dir_all(left);
            }
        }
        let dir = all.join(format!("{:016x}", job.0));
        let make = || {
            let lock = fs::create_dir_all(&dir).and_then(|()| File::create(dir.join("unlocked")))?;
            let _ = lock.try_lock();
            fs::rename(dir.join("unlocked"), dir.join("lock")).map(|()| lock)
        };
        let _lock = make().with_context(|| format!("cannot make {}", dir.display()))?;
        Ok(Self { dir, _lock, site: site.clone(), job, slots: Semaphore::new(MOST_TRANSFERS), idle: Mutex::default() })
    }

    pub fn path(&self) -> &Path {
        &self.dir
    }

    pub fn remove(&self) {
        let _ = fs::remove_dir_all(&self.dir);
    }

    /// Drops the idle connections, so that a private daemon can stop. A failed transfer does so too: if their host has
    /// died, each of them would use up a try.
    pub fn disconnect(&self) {
        self.idle.lock().clear();
    }

    fn new_path(&self) -> Result<String> {
        let path = self.dir.join(format!("{:x}.copy", random_u64()?));
        path.into_os_string().into_string().ok().context("the path of the home is not UTF-8")
    }

    /// The connection is used again only after a transfer that went well.
    async fn client(&self) -> Result<Client> {
        let idle = self.idle.lock().pop();
        match idle {
            Some(client) => Ok(client),
            None => Client::beside(&self.site).await,
        }
    }

    fn is_local(&self, client: &Client) -> bool {
        !self.site.is_remote() && !client.site.has_connection()
    }

    pub async fn upload(&self, path: String, stored: Stored) -> Result<Stored> {
        let (_slot, mut tries) = (self.slots.acquire().await?, 1..TRIES);
        loop {
            match self.upload_once(&path, &stored).await {
                Ok(holder) => return Ok(Stored { holders: vec![holder], ..stored }),
                Err(error) if tries.next().is_none() => return Err(error),
                Err(_) => self.disconnect(),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn upload_once(&self, path: &str, stored: &Stored) -> Result<HostId> {
        let (mut client, link, pin) = (self.client().await?, self.new_path()?, stored.pin(self.job));
        let is_adopted = self.is_local(&client)
            && fs::hard_link(path, &link).is_ok()
            && client.try_call(AdoptFile { pin, digest: stored.digest, path: link.clone() }).await?.is_ok();
        let _ = fs::remove_file(link);
        if !is_adopted {
            inputs::upload(&mut client, pin, File::open(path)?, stored.blob()).await?;
        }
        let holder = client.identity.host.id;
        self.idle.lock().push(client);
        Ok(holder)
    }

    /// Gives the path of a copy. `None` if no holder gives one.
    pub async fn download(&self, stored: &Stored) -> Result<Option<String>> {
        let (_slot, path) = (self.slots.acquire().await?, self.new_path()?);
        for _ in 0..TRIES {
            let mut may_come = false;
            for &holder in &stored.holders {
                let Err(error) = self.download_from(holder, stored, &path).await else { return Ok(Some(path)) };
                let _ = fs::remove_file(&path);
                self.disconnect();
                if error.is::<std::io::Error>() {
                    return Err(error.context(format!("cannot write {path}")));
                }
                may_come |= !matches!(error.downcast_ref(), Some(Refusal::Absent(_)));
            }
            if !may_come {
                break;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(None)
    }

    async fn download_from(&self, holder: HostId, stored: &Stored, path: &str) -> Result<()> {
        let mut client = self.client().await?;
        let is_linked = self.is_local(&client)
            && holder == client.identity.host.id
            && client.try_call(LinkFile { digest: stored.digest, path: path.into() }).await?.is_ok();
        if !is_linked {
            holders::download(&mut client, stored.blob(), holder, &File::create_new(path)?).await?;
        }
        self.idle.lock().push(client);
        Ok(())
    }
}
