//! Resolves and builds an environment for a command whose own machine cannot.

use apollo_shared::model::files::{Blob, BlobKind, Pin};
use apollo_shared::stored::spec::{BuildFailure, Recipe, Software};
use tokio::sync::Semaphore;

use crate::daemon::Host;
use crate::runner::software::Build;
use crate::store::foreign;

/// A build is no task and holds no room, so only a few run at once.
static TURNS: Semaphore = Semaphore::const_new(2);

/// Without a `pin` it only resolves.
pub(super) async fn build(
    host: &Host,
    recipe: Recipe,
    text: Vec<u8>,
    pin: Option<Pin>,
) -> Result<(Software, Blob), BuildFailure> {
    let (turn, home, store) = (TURNS.acquire().await, host.home.clone(), host.store.clone());
    let building = foreign::spawn(move || {
        let (_turn, build) = (turn, Build::elsewhere(&home, recipe, &text)?);
        let Some(pin) = pin else { return Ok((build.resolve()?, Blob::NOTHING)) };
        let mut archive = store.incoming()?;
        Ok((build.run(&mut archive)?, store.commit(archive, pin, BlobKind::File)?))
    });
    building.await.map_err(std::io::Error::other)?
}
