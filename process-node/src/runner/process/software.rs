//! Puts an attempt's command into the software that it brings along.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use apollo_shared::model::ids::AttemptId;
use apollo_shared::model::named::NamedResource;
use apollo_shared::stored::record::Ending;
use apollo_shared::wire::peer::message::{Dispatch, FetchFailure, Work};

use super::ProcessRunner;
use crate::runner::gang::Member;
use crate::runner::reaper::protocol::Launch;
use crate::runner::software::{Installed, Mounts};
use crate::runner::tools::{TERMINAL, Tools};
use crate::runner::{Finished, command};
use crate::store::foreign;

impl ProcessRunner {
    /// Blocks, unless the software is there or the task has none.
    fn installed(&self, work: &Work) -> Result<Option<Arc<Installed>>, String> {
        let Some(id) = work.program.software else { return Ok(None) };
        let archive = work.software.as_ref().map(|file| file.blob.digest).unwrap_or_default();
        let installed = self.shelf.get(id).map_or_else(|| self.shelf.install(id, archive, &self.store), Ok);
        installed.map(Some).map_err(|error| format!("cannot install the task's `{}`: {error}", id.kind.key()))
    }

    /// Installs the software of a queued attempt whose files have come, so that the attempt holds no room meanwhile.
    pub async fn install(self: Arc<Self>, dispatch: Arc<Dispatch>) -> Result<(), FetchFailure> {
        if dispatch.work.program.software.is_none_or(|id| self.shelf.get(id).is_some()) {
            return Ok(());
        }
        let install = move || {
            self.installed(&dispatch.work).map(drop).map_err(|reason| FetchFailure {
                reason,
                absent: self.store.absent_inputs(self.here, &dispatch.work),
                is_local: true,
            })
        };
        foreign::spawn(install).await.unwrap_or(Ok(()))
    }

    /// Keeps the software from being dropped until the attempt has ended.
    fn hold_software(&self, attempt: AttemptId, work: &Work) -> Result<Option<Arc<Installed>>, Ending> {
        let installed = self.installed(work).map_err(Ending::Broken)?;
        if installed.is_some() {
            self.active.lock().entry(attempt).and_modify(|active| active.software.clone_from(&installed));
        }
        Ok(installed)
    }

    /// Writes the command's scripts under `stem`, and notes them in `finished`. It is to run in `dir`.
    pub(super) fn write_command(
        &self,
        dispatch: &Dispatch,
        granted: &[NamedResource],
        (dir, stem): (&Path, &Path),
        finished: &mut Finished,
    ) -> Result<Launch, Ending> {
        let work = &dispatch.work;
        let software = self.hold_software(dispatch.attempt, work).inspect_err(|_| {
            finished.exit.absent = self.store.absent_inputs(self.here, work);
        })?;
        let own = self.environments.get(work.key, work.environment.as_ref());
        let command::Command { mut launch, files } =
            command::build(dispatch, granted, &self.host, (dir, stem), own, software.as_deref());
        let first = finished.files.len();
        for (path, contents) in files {
            let path = finished.files.push_mut(path);
            fs::write(&*path, contents)
                .map_err(|error| Ending::Broken(format!("cannot write {}: {error}", path.display())))?;
        }
        let (own_stem, broken) =
            (self.stem(dispatch.attempt), |error| Ending::Broken(format!("cannot prepare the task: {error}")));
        let mut tools = None;
        if work.gang.is_some() || work.has_terminal {
            finished.files.push(Tools::dir_of(stem));
            tools = Some(Tools::make(stem, work.program.runs_in_image()).map_err(broken)?);
        }
        let member =
            work.gang.as_deref().zip(tools.as_ref()).map(|(place, tools)| Member { dispatch, place, tools, stem });
        member.iter().for_each(|member| member.set_command(&mut launch));
        tools.iter().filter(|_| work.has_terminal).for_each(|tools| tools.wrap(&mut launch, TERMINAL));
        if let Some(software) = &software {
            let (scripts, top) =
                (finished.files[first..].to_vec(), if work.in_place.is_some() { dir } else { &own_stem });
            if work.program.runs_in_image() {
                let _ = fs::create_dir(finished.files.push_mut(Mounts::scratch_of(&own_stem)));
            }
            let moved = tools.as_ref().map(|tools| tools.mounts.clone()).unwrap_or_default();
            let entered =
                software.enter(&mut launch, || Mounts { moved, ..Mounts::of(work, granted, &own_stem, top, scripts) });
            entered.map_err(|error| Ending::Broken(format!("cannot run the image: {error}")))?;
        }
        if let Some(member) = member {
            let (own, secret) = self.place_in_gang(dispatch, member.place);
            member.describe(&mut launch, own, secret, software.as_ref().map(|it| it.root.as_path())).map_err(broken)?;
        }
        Ok(launch)
    }
}
