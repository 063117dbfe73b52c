//! A snapshot is named for a kind and its version. If one differs, the kind needs a new version and a migration:
//! never change the snapshot of a version that has been released.

use apollo_shared::codec::{BACKUP, HTTP_SECRET, LEDGER, MEMBERSHIP};
use apollo_shared::model::ids::{Epoch, HostId, StepId, TaskId};
use apollo_shared::model::program::{Run, Variables};
use apollo_shared::model::sharing::Groups;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::record::{Ended, Retention};

use super::*;
use crate::ledger::state::{self, MemoryRecords, Reader};
use crate::schema::describe;

#[test]
fn each_stored_kind_has_the_layout_of_its_version() {
    for kind in LEDGER.into_iter().chain([MEMBERSHIP, HTTP_SECRET, BACKUP]) {
        let layout = match kind.name {
            "membership" => describe::<Membership>(),
            "HTTP secret" => describe::<Token>(),
            "backup" | "record encoding" => describe::<Vec<(String, u8)>>(),
            "Raft log" => describe::<(LogEntry, Applied, Ballot, Position, (VoterId, LedgerGeneration))>(),
            "command" => describe::<Command>(),
            "host record" => describe::<HostRecord>(),
            "job record" => describe::<JobRecord>(),
            "submission" => describe::<(Submission, Variables)>(),
            "segment" => describe::<apollo_shared::stored::spec::Segment>(),
            "task record" => describe::<TaskRecord>(),
            "summary" => describe::<apollo_shared::stored::record::Summary>(),
            "custody record" => describe::<(JobId, FileLocations)>(),
            "step history" => describe::<((StepHistory, JobId), Vec<HistoryKey>)>(),
            "forecast record" => describe::<apollo_shared::stored::record::PastForecasts>(),
            "group record" => describe::<Groups>() + &records_of_a_group(),
            "retention record" => describe::<Retention>(),
            "ledger index" => describe::<(HostId, JobId, TaskId, StepId, Epoch, Ended)>(),
            other => panic!("the kind `{other}` needs its types here"),
        };
        insta::assert_snapshot!(format!("{}-{}", kind.name.to_lowercase().replace(' ', "-"), kind.version), layout, "");
    }
}

/// The groups' summary is private to the state machine, so its bytes stand for its type.
fn records_of_a_group() -> String {
    let mut records = MemoryRecords::new();
    state::apply(&mut records, old_commands().swap_remove(12).upgrade(), &mut Vec::new()).unwrap();
    records.iter().map(|(key, value)| format!("{} {value:?}\n", key.escape_ascii())).collect()
}

#[test]
fn a_steps_history_has_the_key_of_its_version() {
    let v1::Command::Submit(submit) = old_commands().swap_remove(4) else { panic!("the fifth command is a submit") };
    let mut submission: Submission = submit.submission.upgrade();
    let step = &mut Arc::make_mut(&mut submission.spec).steps[0];
    let plain = step.history_key();
    let program = Arc::make_mut(&mut step.program);
    (program.run, program.setup) = (Run::Argv(vec!["a".into(), "b".into()]), Some("c".into()));
    (program.env, step.estimate) = (vec![("d".into(), "e".into())], Some(Micros(6)));
    let version = LEDGER.iter().find(|kind| kind.name == "step history").unwrap().version;
    insta::assert_snapshot!(format!("step-history-keys-{version}"), format!("{plain} {}", step.history_key()), "");
}

#[test]
fn the_types_of_version_1_stay_frozen() {
    type All = (v1::Membership, v1::LogEntry, v1::Applied, v1::Ballot, v1::Command, v1::HostRecord, v1::JobRecord);
    insta::assert_snapshot!("frozen-1", describe::<All>(), "");
}

/// One of each command, as version 1 encoded them.
fn old_commands() -> Vec<v1::Command> {
    let digits = include_str!("commands-1.hex").replace('\n', "");
    let bytes = (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap());
    v1::FORMAT.decode(&Vec::from_iter(bytes)).unwrap()
}

#[test]
fn every_old_command_is_upgraded_with_its_secrets_encrypted_and_its_history_under_the_new_key() {
    let token = Token::from([7; 32]);
    let mut migration = Migration::new(&token);
    let commands = Vec::from_iter(old_commands().into_iter().map(|old| migration.command(old)));
    let (Command::Submit(submit), Command::Record(batches)) = (&commands[4], &commands[5]) else {
        panic!("{commands:?}")
    };
    let learnt = &batches[0].end.as_ref().unwrap().learnt;
    assert_eq!(learnt[0].0, submit.submission.spec.steps[0].history_key());

    let mut records = MemoryRecords::new();
    let submit =
        Command::Submit(Box::new(apollo_shared::stored::record::Submit { after: Vec::new(), ..*submit.clone() }));
    state::apply(&mut records, submit, &mut Vec::new()).unwrap();
    let unreadable = |token: Token| {
        let tokens = [token];
        records.iter().filter(|(key, value)| secrets::is_unreadable(key, value, &tokens).unwrap()).count()
    };
    assert_eq!((unreadable(token.clone()), unreadable(Token::from([8; 32]))), (0, 1));
    let mut submission = Reader(&records).submission(JobId(1)).unwrap().unwrap();
    assert!(secrets::decrypt(&mut submission, &token));
    assert_eq!(submission.spec.environment, Some([("K".into(), "v".into())].into()));
}
