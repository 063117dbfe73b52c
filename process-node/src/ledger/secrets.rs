//! Keeps a job's environment unreadable without the cluster's token. The leader encrypts it before the job goes into
//! the log and decrypts it for whoever asks, so no file, snapshot or backup has it in the clear.
//!
//! An encrypted environment is stored as one variable, under a name that no real variable can have.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::Arc;

use anyhow::Result;
use apollo_shared::codec::{self, STORED};
use apollo_shared::stored::record::Command;
use apollo_shared::stored::spec::Submission;
use apollo_shared::transport::Token;
use redb::{Database, ReadableDatabase, ReadableTable};

use super::disk::{LOG, RECORDS};
use super::raft::stored::{Encoded, LogEntry, Payload};

const ENCRYPTED: &str = "\0encrypted";
/// The first byte of the key of a [`Submission`].
const SUBMISSION: u8 = b's';

pub(super) fn encrypt(submission: &mut Submission, token: &Token) {
    if let Some(variables) = &submission.spec.environment {
        let encrypted = OsString::from_vec(token.encrypt(STORED.encode(variables)));
        Arc::make_mut(&mut submission.spec).environment = Some([(ENCRYPTED.into(), encrypted)].into());
    }
}

fn ciphertext(submission: &Submission) -> Option<&[u8]> {
    match submission.spec.environment.as_deref()? {
        [(name, value)] if name == ENCRYPTED => Some(value.as_bytes()),
        _ => None,
    }
}

pub(crate) fn is_encrypted(submission: &Submission) -> bool {
    ciphertext(submission).is_some()
}

/// Returns false, and changes nothing, unless the submission has an environment that `token` encrypted.
pub(super) fn decrypt(submission: &mut Submission, token: &Token) -> bool {
    let plain = ciphertext(submission).and_then(|encrypted| token.decrypt(encrypted));
    let Some(variables) = plain.and_then(|plain| STORED.decode(&plain).ok()) else { return false };
    Arc::make_mut(&mut submission.spec).environment = Some(variables);
    true
}

/// Whether this record of the ledger holds an environment that none of `tokens` decrypts.
pub(super) fn is_unreadable(key: &[u8], value: &[u8], tokens: &[Token]) -> Result<bool> {
    if key.first() != Some(&SUBMISSION) {
        return Ok(false);
    }
    let mut submission = STORED.decode(value)?;
    Ok(is_encrypted(&submission) && !tokens.iter().any(|token| decrypt(&mut submission, token)))
}

/// Re-encrypts with `token` all that one of `former` encrypted, in one commit. Only for a ledger with no other replica.
pub(super) fn change_token(database: &Database, former: &[Token], token: &Token) -> Result<()> {
    let change = |submission: &mut Submission| {
        let is_former = former.iter().any(|former| decrypt(submission, former));
        if is_former {
            encrypt(submission, token);
        }
        is_former
    };
    let (read, write) = (database.begin_read()?, database.begin_write()?);
    let (mut records, mut log) = (write.open_table(RECORDS)?, write.open_table(LOG)?);
    for record in read.open_table(RECORDS)?.range([SUBMISSION].as_slice()..[SUBMISSION + 1].as_slice())? {
        let (key, value) = record?;
        let mut submission = STORED.decode(value.value())?;
        if change(&mut submission) {
            records.insert(key.value(), STORED.encode(&submission).as_slice())?;
        }
    }
    for entry in read.open_table(LOG)?.iter()? {
        let (index, bytes) = entry?;
        let mut entry = LogEntry::read(index.value(), bytes.value())?;
        let Payload::Commands(commands) = &mut entry.payload else { continue };
        for encoded in commands {
            if let Ok(mut command) = encoded.decode()
                && let Command::Submit(submit) | Command::Apply(submit) = &mut command
                && change(&mut submit.submission)
            {
                *encoded = Encoded::new(&command);
            }
        }
        log.insert(index.value(), codec::RAFT.encode(&entry).as_slice())?;
    }
    drop((records, log));
    Ok(write.commit()?)
}
