//! Pulls an image with `skopeo`, and flattens its layers.

use std::fs::{self, File};
use std::process::Command;

use apollo_shared::stored::spec::{Software, labels};
use serde_json::Value;

use super::tool::{self, items, text};
use super::{Build, Built, Manifest, Result, archive, refusal};

fn skopeo(build: &Build, arguments: &[&str]) -> Result<Vec<u8>> {
    let mut command = Command::new("skopeo");
    tool::run(command.arg("--tmpdir").arg(&build.scratch).args(arguments).current_dir(&build.dir), "skopeo")
}

/// Also gives a reference that means this very image.
pub fn resolve(build: &Build) -> Result<(Software, String)> {
    let given = build.recipe.items.first().map_or("", |name| name.trim_start_matches("docker://"));
    let is_on_disk = Build::is_on_disk(given);
    // skopeo takes no reference that has both a tag and a digest.
    let name = given.split('@').next().unwrap_or(given);
    let repository = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |parts| parts.0);
    let source = match given.split_once('@') {
        _ if is_on_disk => given.into(),
        Some((_, digest)) => format!("docker://{repository}@{digest}"),
        None => format!("docker://{given}"),
    };
    let found = tool::json(&skopeo(build, &["--command-timeout=2m", "inspect", "--no-tags", &source])?)?;
    let digest = text(&found["Digest"]);
    let processor = match text(&found["Architecture"]).as_str() {
        "amd64" => "x86_64".into(),
        "arm64" => "aarch64".into(),
        "ppc64le" => "powerpc64".into(),
        "" => std::env::consts::ARCH.into(),
        other => other.into(),
    };
    let exact = if is_on_disk { source } else { format!("docker://{}@{digest}", text(&found["Name"])) };
    let (versions, abilities) = (vec![format!("{name}@{digest}")], vec![labels::IMAGES.into(), processor]);
    Ok((build.software(versions, vec![digest], abilities), exact))
}

pub fn build(build: &Build) -> Result<Built> {
    let ((software, source), pulled, root) =
        (resolve(build)?, build.scratch.join("pulled"), build.scratch.join("root"));
    let target = format!("dir:{}", super::utf8(&pulled)?);
    skopeo(build, &["copy", "--quiet", "--retry-times=2", "--dest-decompress", &source, &target])?;
    let blob = |descriptor: &Value| pulled.join(text(&descriptor["digest"]).rsplit([':', '/']).next().unwrap_or(""));
    let listed = tool::json(&fs::read(pulled.join("manifest.json"))?)?;
    if !listed["layers"].is_array() {
        return Err(refusal("its manifest is of a format from before 2016; push it again with a later tool"));
    }
    fs::create_dir(&root)?;
    for (number, layer) in (1..).zip(items(&listed["layers"])) {
        let unpacked = File::open(blob(layer)).and_then(|layer| archive::unpack(layer, &root, true));
        unpacked.map_err(|error| refusal(format!("cannot unpack its layer {number}: {error}")))?;
    }
    let settings = tool::json(&fs::read(blob(&listed["config"]))?)?;
    let pairs = items(&settings["config"]["Env"]).iter().filter_map(|pair| pair.as_str()?.split_once('='));
    let variables = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    Ok(Built { software, manifest: Manifest { variables, ..Manifest::default() }, root })
}
