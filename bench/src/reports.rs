//! Made-up reports, for benchmarks of more hosts than one machine could run.

use apollo_shared::model::ids::{Boot, LeaseGeneration};
use apollo_shared::model::matrix::WaitMatrix;
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::time::Micros;
use apollo_shared::model::timeline::Timeline;
use apollo_shared::wire::peer::report::{Load, Report, Spare};
use fastrand::Rng;

pub const CAPACITY: Resources = Resources::new(MilliCpus::whole(128), Bytes::mib(512 << 10));
pub const BOOT: Boot = Boot(1);

/// Eight `running` tasks fill the host. Each has from a second to half an hour left.
pub fn made_up(sequence: u64, running: u32, rng: &mut Rng) -> Report {
    let (mut timeline, mut load) =
        (Timeline::idle(CAPACITY), Load { running, lease_generation: Some(LeaseGeneration(0)), ..Load::default() });
    for _ in 0..running {
        let need = Resources::new(MilliCpus::whole(16), Bytes::mib(rng.u64(1..64) << 10));
        timeline.book(need, Micros::ZERO, Micros::from_millis(rng.u64(1_000..2_000) << rng.u32(0..11)));
        load.used.regular += need;
    }
    let (matrix, spare) = (WaitMatrix::new(CAPACITY, &timeline), Spare { timeline: timeline.clone(), claim: None });
    Report { sequence: (BOOT, sequence), matrix, timeline, doubt: Micros::ZERO, claim: None, spare, hold: None, load }
}
