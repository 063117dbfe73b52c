//! The software that a task brings along: an image, a Python environment or a conda environment.
//!
//! One machine [builds](Build) it into an archive, which travels through the store like an input. Each host
//! [installs](Installed) that once, on its [`Shelf`].

mod archive;
mod build;
mod container;
mod install;
mod relocate;
mod shelf;

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::build::Build;
pub(crate) use self::container::Mounts;
pub use self::container::why_no_images;
pub(crate) use self::install::Installed;
pub(crate) use self::shelf::Shelf;

/// What an archive says of its files. It is JSON, so a later release can add fields.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Manifest {
    /// The path at which the environment was built, which some of its files mention.
    prefix: String,
    /// The `python3.N` that a Python environment needs of its host.
    python: String,
    variables: Vec<(String, String)>,
}

fn search_path() -> Vec<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or(super::DEFAULT_PATH.into())).collect()
}

/// Each program of this name on the `PATH`.
fn on_path(name: &str) -> impl Iterator<Item = PathBuf> {
    search_path().into_iter().map(move |folder| folder.join(name)).filter(|path| path.is_absolute() && path.is_file())
}

/// This machine's [abilities](apollo_shared::stored::record::HostProfile::abilities), but for images.
pub fn abilities() -> Vec<String> {
    let candidates = (7..24).map(|minor| format!("python3.{minor}"));
    let pythons = BTreeSet::from_iter(candidates.filter(|name| on_path(name).next().is_some()));
    [std::env::consts::ARCH.to_owned()].into_iter().chain(pythons).collect()
}
