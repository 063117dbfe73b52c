//! The golden bytes change only together with a format's version.

use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::estimate::{Estimate, Experience};
use crate::files::{Blob, BlobKind, Digest, Pin};
use crate::ids::*;
use crate::matrix::{Load, Report, Spare, WaitMatrix};
use crate::message::*;
use crate::named::{GPUS, Named, Stock, Units};
use crate::note::{Bulletin, Note};
use crate::record::*;
use crate::resources::{Bytes, MilliCpus, Resources};
use crate::resume::{Recipe, Reuse};
use crate::sharing::{Class, Group};
use crate::slurm::{Slurm, Warning};
use crate::spec::*;
use crate::time::{Micros, Moment, Timing};
use crate::timeline::Timeline;

const BLOB: Blob = Blob { digest: Digest([7; 32]), size: Bytes(300), kind: BlobKind::Executable };
const ROOM: Resources = Resources { cpus: MilliCpus(1_500), mem: Bytes::mib(300), named: GPU };
const GPU: Named = {
    let mut named = Named::NONE;
    named.0[0] = Units::ONE;
    named
};
const TIMING: Timing = Timing { wait: Micros(1), transfer: Micros(2), runtime: Micros(3) };
const ATTEMPT: AttemptId = AttemptId { job: JobId(4), epoch: Epoch(5), serial: 6 };

fn work() -> Work {
    let pin = Pin { job: JobKey(8), file: FileId(9), result: true };
    Work {
        task: "map[a=1]".into(),
        variables: vec![("a".into(), Variable::One("1".into())), ("b".into(), Variable::List(vec!["p".into()]))],
        inputs: vec![InputFile { path: "i".into(), pin, blob: BLOB, holders: vec![HostId(2)] }],
        outputs: vec![OutputFile { path: "o".into(), pin, directory: true }],
        ..Work::default()
    }
}

fn packet() -> Packet {
    let dispatch = Dispatch {
        attempt: ATTEMPT,
        need: ROOM,
        path: Micros(10),
        runtime: Estimate { mean: Micros(11), spread: Micros(12) },
        work: work(),
        ..Dispatch::default()
    };
    let exit = Box::new(Exit { outputs: vec![BLOB], ..Ending::Exited(0).into() });
    let bodies = [
        Body::ToHost(ToHost::Dispatch(Arc::new(dispatch))),
        Body::ToHost(ToHost::Close { key: JobKey(8), purge: true }),
        Body::ToManager(ToManager::Finished { attempt: ATTEMPT, actual: TIMING, exit }),
        Body::ToManager(ToManager::Kept { serial: 1, failure: None }),
    ];
    let mut timeline = Timeline::idle(ROOM);
    timeline.book(ROOM, Micros::ZERO, Micros::from_secs(2));
    let matrix = WaitMatrix::new(ROOM, &timeline);
    Packet {
        from: HostId(1),
        session: (Boot(2), 3),
        echo: Some((Boot(4), 5)),
        notes: vec![
            Note::Subscribe(true),
            Note::Bulletin(Arc::new(Bulletin { number: 1, is_whole: false, reports: Vec::new(), unchanged: 6 })),
        ],
        ack: 6,
        offset: 7,
        messages: bodies.map(|body| Message { job: JobId(4), epoch: Epoch(5), body }).into(),
        report: Some(Arc::new(Report {
            sequence: (Boot(2), 8),
            matrix,
            spare: Spare { timeline: timeline.clone(), claim: None },
            timeline,
            doubt: Micros(9),
            claim: None,
            load: Load::default(),
        })),
        leaving: false,
    }
}

fn commands() -> Vec<Command> {
    let field = Part::Field(Field { axis: AxisId(0), column: Some(1) });
    let pattern = Pattern { parts: vec![Part::Text("d/".into()), field], directory: false };
    let source = Source::Listed { ends: vec![1], files: vec![FileId(0)] };
    let step = Step {
        name: "s".into(),
        inputs: vec![Input { name: "i".into(), pattern: pattern.clone(), source }],
        outputs: vec![Output { name: "o".into(), pattern, keep: true }],
        cpus: MilliCpus(500),
        mem: vec![Bytes(5), Bytes(6)],
        gpus: Units(250),
        resources: vec![("r".into(), Units(3))],
        class: Some(Class::Opportunistic),
        timeout: Some(Micros(9)),
        retries: 2,
        ..Step::default()
    };
    let values = Values::Numbers { runs: vec![NumberRun { first: 1, stride: 2, end: 3 }], width: 4 };
    let axes = vec![Axis { name: "a".into(), values, columns: Vec::new() }];
    let warning = Some(Warning { signal: 12, lead: Micros(30), is_for_shell: true });
    let spec = Arc::new(JobSpec {
        name: "j".into(),
        priority: -1,
        axes,
        steps: vec![step],
        environment: Some([("K".into(), "v".into())].into()),
        slurm: Some(Arc::new(Slurm { warning, ..Slurm::default() })),
        ..JobSpec::default()
    });
    let attempt = AttemptRecord {
        id: ATTEMPT,
        host: HostId(1),
        started: Moment(7),
        terms: Terms { tenure: Tenure(2), backlog: Micros(8), predicted: TIMING, ..Terms::default() },
        actual: TIMING,
        ending: Some(Ending::Cancelled),
        frozen_since: None,
        placing: Placing {
            runners_up: [Some(Candidate { host: HostId(2), timing: TIMING, is_avoided: true }), None],
            bounced: 3,
            ..Placing::default()
        },
        usage: Usage::default(),
    };
    // How a recipe is hashed is a part of the format too.
    let reused = Recipe::of(&work()).map(|recipe| Reuse { job: JobId(3), recipe, read: Default::default() });
    let tasks =
        vec![TaskRecord { state: TaskState::Cancelled, attempts: vec![attempt], reused, ..TaskRecord::default() }];
    let (job, epoch, manager, at) = (JobId(4), Epoch(5), HostId(1), Moment(7));
    let experience = Experience { samples: 3, secs: 1.5, peak_mem: Bytes(4), ..Experience::default() };
    let learnt = spec.signatures().map(|signature| (signature, experience)).collect();
    let end = Some(JobEnd {
        state: JobState::Cancelled,
        cause: Some("c".into()),
        at,
        learnt,
        custody: Custody { keepers: vec![manager], is_short: true },
    });
    let (address, labels) = (([127, 0, 0, 1], 7_477).into(), [("k".into(), "v".into())].into());
    let profile = HostProfile {
        key: HostKey(1),
        name: "h".into(),
        address,
        capacity: ROOM,
        labels,
        stocks: vec![Stock::of_ids(GPUS, vec!["4".into()])],
        isolation: Isolation::Cgroup,
    };
    let submission = Submission { spec, blobs: vec![BLOB], history: vec![Some(experience)] };
    vec![
        Command::Join { profile, id: Some(manager), boot: Boot(2), rename: true },
        Command::Presence { host: manager, tenure: Tenure(2), presence: Presence::Lost },
        Command::Drain { host: manager, is_draining: true },
        Command::Forget(manager),
        Command::Submit(Box::new(Submit {
            key: JobKey(8),
            submission,
            tasks: 3,
            after: vec![job],
            manager,
            input_holders: vec![manager],
            head_start: 4,
            at,
        })),
        Command::Record(vec![Batch {
            job,
            epoch,
            number: 6,
            tasks,
            progress: Progress::default(),
            input_holders: vec![manager],
            cleared: vec![(StepId(0), 9)],
            end,
        }]),
        Command::Cancel { job, at },
        Command::Retry { job, epoch, manager },
        Command::Takeover { job, epoch, manager },
        Command::Repair { job, epoch, manager },
        Command::Retain(Retention::default()),
        Command::Prune(Ended { at, job }),
        Command::Group("g".into(), Some(Group { cpus: Some(ROOM.cpus), mem: None, weight: 2.5 })),
        Command::Drop(job, vec![1..2, 4..6]),
    ]
}

fn hex(bytes: &[u8]) -> String {
    bytes.chunks(40).map(|line| data_encoding::HEXLOWER.encode(line) + "\n").collect()
}

#[test]
fn a_packet_has_its_golden_bytes() {
    insta::assert_snapshot!(format!("wire-{}", WIRE.version), hex(&WIRE.encode(&packet())));
    assert_eq!(WIRE.decode::<Packet>(&WIRE.encode(&packet())).unwrap(), packet());
}

#[test]
fn stored_commands_have_their_golden_bytes() {
    insta::assert_snapshot!(format!("stored-{}", STORED.version), hex(&STORED.encode(&commands())));
    assert_eq!(STORED.decode::<Vec<Command>>(&STORED.encode(&commands())).unwrap(), commands());
}

#[test]
fn another_version_is_named_and_a_huge_length_is_not_believed() {
    assert!(STORED.decode::<u8>(&[200, 0]).unwrap_err().to_string().contains("version 200"));
    assert!(WIRE.decode::<Vec<String>>(&WIRE.encode(&(1u64 << 40, 1u64 << 40))).is_err());
}

proptest! {
    #[test]
    fn a_damaged_packet_is_refused_or_whole(damage in vec((any::<Index>(), any::<u8>()), 1..4), cut: Index) {
        let mut bytes = WIRE.encode(&packet());
        prop_assert!(WIRE.decode::<Packet>(&bytes[..cut.index(bytes.len())]).is_err());
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        if let Ok(packet) = WIRE.decode::<Packet>(&bytes) {
            prop_assert_eq!(WIRE.decode::<Packet>(&WIRE.encode(&packet)).unwrap(), packet);
        }
    }
}
