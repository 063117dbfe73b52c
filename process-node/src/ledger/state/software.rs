//! Lists the environments that jobs have brought, so that each is built once for the cluster.

use apollo_shared::model::files::{Blob, Contents};
use apollo_shared::model::ids::JobId;
use apollo_shared::stored::record::JobRecord;
use apollo_shared::stored::spec::{Software, Submission};

use super::{Reader, Result, Writer, keys};

type Listed = (JobId, Software, Blob);

impl Reader<'_> {
    pub fn software(self, key: Contents) -> Result<Option<(Software, Blob)>> {
        Ok(self.value::<Listed>(&keys::software(key))?.map(|(_, software, blob)| (software, blob)))
    }
}

impl Writer<'_> {
    pub(super) fn list_software(&mut self, job: &mut JobRecord, submission: &Submission) -> Result<()> {
        job.software = submission.spec.software.iter().map(Software::summary).collect();
        for software in submission.spec.software.iter().filter(|software| software.key != Software::UNKNOWN) {
            if let Some(blob) = submission.blobs.get(software.file as usize) {
                self.put(&keys::software(software.key), &(job.id, software, blob))?;
            }
        }
        Ok(())
    }

    /// Takes out the environments that no later job has listed.
    pub(super) fn unlist_software(&mut self, job: &JobRecord) -> Result<()> {
        let submission = if job.software.is_empty() { None } else { self.read().submission(job.id)? };
        for key in submission.iter().flat_map(|it| &it.spec.software).map(|software| keys::software(software.key)) {
            if self.read().value::<Listed>(&key)?.is_some_and(|(by, ..)| by == job.id) {
                self.records.remove(&key)?;
            }
        }
        Ok(())
    }
}
