//! The command that a task runs, and its environment.

use std::ffi::OsString;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::fields::FieldHasher;
use super::files::Contents;

pub type Variables = Arc<[(String, OsString)]>;

/// Whether a variable may be passed to tasks on other hosts. Secrets may not, nor values that hold only on this host.
pub fn is_exportable(name: &str) -> bool {
    !name.starts_with("APOLLO_") && !["CUDA_VISIBLE_DEVICES", "HOSTNAME"].contains(&name)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub run: Run,
    pub setup: Option<String>,
    pub env: Vec<(String, String)>,
    pub software: Option<SoftwareId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum SoftwareKind {
    Image,
    Python,
    Conda,
}

impl SoftwareKind {
    pub const ALL: [Self; 3] = [Self::Image, Self::Python, Self::Conda];

    pub fn key(self) -> &'static str {
        ["image", "python", "conda"][self as usize]
    }
}

/// Names an environment by the exact versions of all that is in it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SoftwareId {
    pub kind: SoftwareKind,
    pub hash: Contents,
}

impl std::fmt::Display for SoftwareId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}-{:032x}", self.kind.key(), u128::from_be_bytes(self.hash.0))
    }
}

impl Program {
    pub fn runs_in_image(&self) -> bool {
        self.software.is_some_and(|id| id.kind == SoftwareKind::Image)
    }

    /// Adds the command, its setup and its software to a hash.
    pub(crate) fn hash_command(&self, fields: &mut FieldHasher) {
        match &self.run {
            Run::Script(text) => _ = fields.add("script", text),
            Run::Argv(argv) => argv.iter().for_each(|argument| _ = fields.add("argument", argument)),
        }
        if let Some(setup) = &self.setup {
            fields.add("setup", setup);
        }
        if let Some(software) = self.software {
            fields.add("software", software.hash.0);
        }
    }

    /// Each name that follows a `$` or a `${` in the program's text.
    pub fn mentions(&self) -> impl Iterator<Item = &str> {
        let texts = match &self.run {
            Run::Script(text) => std::slice::from_ref(text),
            Run::Argv(argv) => argv,
        };
        let tails = texts.iter().chain(&self.setup).flat_map(|text| text.split('$').skip(1));
        tails.filter_map(|tail| {
            tail.trim_start_matches('{').split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next()
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Run {
    Script(String),
    Argv(Vec<String>),
}

impl Default for Run {
    fn default() -> Self {
        Self::Script(String::new())
    }
}
