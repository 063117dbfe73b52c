//! The golden bytes change only together with a format's version.

mod schema;

use std::collections::HashSet;
use std::fmt::Debug;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::model::estimate::Estimate;
use crate::model::files::{Blob, BlobKind, Digest, Pin};
use crate::model::ids::*;
use crate::model::matrix::WaitMatrix;
use crate::model::named::{Named, Units};
use crate::model::resources::{Bytes, MilliCpus, Resources};
use crate::model::time::{Micros, Timing};
use crate::model::timeline::Timeline;
use crate::stored::record::Ending;
use crate::wire::client::rpc::{DaemonReply, Frame, LedgerReply, LedgerRequest, Refusal, Request, Response};
use crate::wire::peer::message::*;
use crate::wire::peer::note::{Bulletin, Note};
use crate::wire::peer::report::{Load, Report, Spare};

const BLOB: Blob = Blob {
    digest: Digest([7; 32]),
    size: Bytes(300),
    kind: BlobKind::File,
    mode: 0o750,
    modified: crate::model::files::FileTime(9),
};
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
            hold: None,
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

fn hex(bytes: &[u8]) -> String {
    bytes.chunks(40).map(|line| data_encoding::HEXLOWER.encode(line) + "\n").collect()
}

#[test]
fn a_packet_has_its_golden_bytes() {
    insta::assert_snapshot!(format!("wire-{}", WIRE.version), hex(&WIRE.encode(&packet())));
    assert_eq!(WIRE.decode::<Packet>(&WIRE.encode(&packet())).unwrap(), packet());
}

/// This fails when a type that travels gains, loses, reorders or changes any field or variant.
#[test]
fn everything_on_the_wire_has_the_layout_of_its_version() {
    let layout = schema::describe::<(Request, Response, Hello, Packet)>();
    insta::assert_snapshot!(format!("wire-layout-{}", WIRE.version), layout, "");
}

/// One line for each variant of `T`: its name, and the bytes of a made-up value. Every value must read back.
fn golden_lines<T: Debug + Serialize + DeserializeOwned>(title: &str) -> String {
    let (mut lines, mut variants) = (String::new(), HashSet::new());
    for value in schema::samples::<T>() {
        let (bytes, text) = (WIRE.encode(&value), format!("{value:?}"));
        assert_eq!(format!("{:?}", WIRE.decode::<T>(&bytes).unwrap()), text);
        if variants.insert(std::mem::discriminant(&value)) {
            let name = text.split(['(', ' ']).next().unwrap();
            lines += &format!("{title} {name}: {}\n", data_encoding::HEXLOWER.encode(&bytes));
        }
    }
    lines
}

#[test]
fn every_request_and_every_reply_has_its_golden_bytes() {
    let lines = [
        golden_lines::<Request>("request"),
        golden_lines::<LedgerRequest>("ledger request"),
        golden_lines::<Frame>("frame"),
        golden_lines::<DaemonReply>("reply to"),
        golden_lines::<LedgerReply>("ledger's reply to"),
        golden_lines::<Refusal>("refusal"),
    ];
    insta::assert_snapshot!(format!("requests-{}", WIRE.version), lines.concat(), "");
}

#[test]
fn a_ledger_with_a_later_version_of_one_kind_or_with_a_new_kind_is_refused() {
    check_ledger_versions(&ledger_versions()).unwrap();
    for kind in [("task record", 200u8), ("novelty", 1)] {
        let refusal = check_ledger_versions(&STORED.encode(&vec![("job record", 2), kind])).unwrap_err().to_string();
        assert!(refusal.contains("a newer release") && refusal.contains(kind.0), "{refusal}");
    }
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
