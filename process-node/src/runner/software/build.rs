//! Resolves a recipe to exact versions, and builds its archive. The usual tools do that, with their user's own settings.

mod conda;
mod image;
mod python;
mod tool;

use std::fs;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use apollo_shared::model::fields::FieldHasher;
use apollo_shared::model::files::Contents;
use apollo_shared::model::program::{SoftwareId, SoftwareKind};
use apollo_shared::stored::spec::{BuildFailure, Recipe, Software};

use super::{Manifest, archive};
use crate::store::home::Home;
use crate::store::tree::remove_tree;

type Result<T> = std::result::Result<T, BuildFailure>;

/// An environment on the builder's disk.
struct Built {
    software: Software,
    manifest: Manifest,
    root: PathBuf,
}

/// All its methods block.
pub struct Build {
    recipe: Recipe,
    /// Where the recipe's relative paths start.
    dir: PathBuf,
    scratch: PathBuf,
    /// It tells other builds that `scratch` is in use.
    _lock: fs::File,
}

impl Build {
    pub fn new(home: &Home, recipe: Recipe, dir: &Path) -> Result<Self> {
        let builds = home.builds();
        fs::create_dir_all(&builds)?;
        let turn = fs::File::open(&builds)?;
        turn.lock()?;
        // These are of builds that were killed.
        let is_unused = |path: &PathBuf| fs::File::open(path).is_ok_and(|folder| folder.try_lock().is_ok());
        fs::read_dir(&builds)?.flatten().map(|entry| entry.path()).filter(is_unused).for_each(|it| remove_tree(&it));
        let scratch = tempfile::tempdir_in(builds)?.keep();
        let _lock = fs::File::open(&scratch)?;
        _lock.lock()?;
        Ok(Self { recipe, dir: dir.into(), scratch, _lock })
    }

    /// For a machine that does not have the submit directory. `text` is that of the recipe's file.
    pub fn elsewhere(home: &Home, recipe: Recipe, text: &[u8]) -> Result<Self> {
        let mut build = Self::new(home, recipe, Path::new(""))?;
        build.dir = build.scratch.clone();
        // The client's own interpreter is seldom at the same path here, and then its version has to do.
        let version = |path: &String| Path::new(path).file_name().map(|name| name.to_string_lossy().into_owned());
        build.recipe.interpreter = build.recipe.interpreter.as_ref().and_then(version);
        if let Some(file) = &mut build.recipe.file {
            *file =
                if build.recipe.kind == SoftwareKind::Conda { "environment.yml" } else { "requirements.txt" }.into();
            fs::write(build.dir.join(file), text)?;
        }
        Ok(build)
    }

    /// Whether an image's name is a path, and no registry's.
    pub fn is_on_disk(image: &str) -> bool {
        ["oci:", "oci-archive:", "docker-archive:"].iter().any(|transport| image.starts_with(transport))
    }

    /// The `key` of what this gives is final. Its `id` may change as it is built.
    pub fn resolve(&self) -> Result<Software> {
        match self.recipe.kind {
            SoftwareKind::Image => image::resolve(self).map(|(software, _)| software),
            SoftwareKind::Python => python::resolve(self),
            SoftwareKind::Conda => conda::resolve(self),
        }
    }

    pub fn run(&self, archive: impl Write) -> Result<Software> {
        let Built { software, manifest, root } = match self.recipe.kind {
            SoftwareKind::Image => image::build(self),
            SoftwareKind::Python => python::build(self),
            SoftwareKind::Conda => conda::build(self),
        }?;
        archive::pack(&manifest, &root, BufWriter::with_capacity(1 << 18, archive))?;
        Ok(software)
    }

    /// `exact` has a text for each part, which differs for any two builds of that part.
    fn software(&self, versions: Vec<String>, mut exact: Vec<String>, abilities: Vec<String>) -> Software {
        let mut fields = FieldHasher::new(self.recipe.kind.key());
        exact.sort();
        exact.iter().chain(&abilities).for_each(|part| _ = fields.add("part", part));
        let key = Contents(fields.finish());
        Software { id: SoftwareId { kind: self.recipe.kind, hash: key }, key, versions, abilities, file: 0 }
    }
}

impl Drop for Build {
    fn drop(&mut self) {
        remove_tree(&self.scratch);
    }
}

fn refusal(log: impl Into<String>) -> BuildFailure {
    BuildFailure { log: log.into(), is_local: false }
}

fn utf8(path: &Path) -> Result<String> {
    path.to_str().map(Into::into).ok_or_else(|| refusal("the path of the home is not UTF-8"))
}
