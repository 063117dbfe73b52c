use apollo_shared::model::ids::{Boot, HostKey};
use apollo_shared::model::matrix::WaitMatrix;
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::timeline::Timeline;
use apollo_shared::stored::record::{HostProfile, HostRecord};
use apollo_shared::tuning::Tuning;
use apollo_shared::view::ClusterView;
use apollo_shared::wire::peer::report::{Load, Spare};
use fastrand::Rng;
use proptest::prelude::*;
use rustc_hash::FxHashSet;

use super::*;
use crate::View;

const CAPACITY: Resources = Resources::new(MilliCpus::whole(4), Bytes::mib(1_024));
const SECOND: Micros = Micros::from_secs(1);
const TICK: Micros = Micros::from_millis(50);
/// The first block is hosts 1 to 4, and this is its first relay. Host 5 subscribes.
const RELAY: HostId = HostId(3);
const SUBSCRIBER: HostId = HostId(5);

fn roster() -> Arc<Roster> {
    let mut roster = Roster::new(4);
    for id in 1..=5 {
        let profile = HostProfile::plain(HostKey(id.into()), format!("h{id}"), ([127, 0, 0, 1], 0).into(), CAPACITY);
        roster.insert(Arc::new(HostRecord::unconfirmed(HostId(id), Boot(1), profile)));
    }
    Arc::new(roster)
}

fn report(now: Moment, running: u32) -> Arc<Report> {
    let timeline = Timeline::idle(CAPACITY);
    let (matrix, spare) = (WaitMatrix::new(CAPACITY, &timeline), Spare { timeline: timeline.clone(), claim: None });
    let load = Load { running, ..Load::default() };
    Arc::new(Report {
        sequence: (Boot(1), now.0),
        matrix,
        timeline,
        doubt: Micros::ZERO,
        claim: None,
        spare,
        hold: None,
        load,
    })
}

fn bulletins(relay: &mut Relay, now: Moment) -> Vec<Arc<Bulletin>> {
    let mut notes = Vec::new();
    relay.act(now, &roster(), &mut notes);
    notes
        .into_iter()
        .filter_map(|(_, note)| if let Note::Bulletin(bulletin) = note { Some(bulletin) } else { None })
        .collect()
}

#[test]
fn a_report_that_says_nothing_new_costs_one_bit() {
    let (mut relay, second) = (Relay::new(RELAY, SECOND), |number| Moment(0) + SECOND * number);
    relay.on_subscribe(second(1), &roster(), SUBSCRIBER, true);
    let mut pass = |at, running: [u32; 2]| {
        [1, 4]
            .into_iter()
            .zip(running)
            .for_each(|(host, running)| relay.on_report(at, &roster(), HostId(host), &report(at, running)));
        let bulletin = bulletins(&mut relay, at).remove(0);
        (Vec::from_iter(bulletin.reports.iter().map(|(host, ..)| host.0)), bulletin.unchanged)
    };
    assert_eq!(pass(second(1), [0, 0]), (vec![1, 4], 0));
    assert_eq!(pass(second(2), [0, 0]), (vec![], 0b1001));
    assert_eq!(pass(second(3), [1, 0]), (vec![1], 0b1000));
}

#[test]
fn a_relay_takes_only_so_many_subscribers_and_rests_once_they_stop_asking() {
    let mut relay = Relay::new(RELAY, SECOND);
    let refused = (10..100)
        .filter(|&from| relay.on_subscribe(Moment(0), &roster(), HostId(from), true) == Some(Note::Full))
        .count();
    assert_eq!((refused, bulletins(&mut relay, Moment(0)).len()), (90 - MOST_SUBSCRIBERS, MOST_SUBSCRIBERS));
    assert_eq!((bulletins(&mut relay, Moment(0) + SECOND * ASK_LASTS).len(), relay.due()), (0, None));
}

#[test]
fn the_only_host_of_a_block_takes_as_many_subscribers_as_a_full_block_would() {
    let mut relay = Relay::new(SUBSCRIBER, SECOND);
    (10..1_000).for_each(|from| _ = relay.on_subscribe(Moment(0), &roster(), HostId(from), true));
    assert_eq!(relay.subscribers(), 4 * MOST_SUBSCRIBERS);
}

proptest! {
    #[test]
    fn whatever_is_lost_the_subscriber_comes_to_have_what_the_relay_has(seed: u64) {
        let (roster, mut rng, mut running) = (roster(), Rng::with_seed(seed), [0; 4]);
        let mut view = View::new(Tuning::default().with_blocks_of(4));
        let mut relays: Vec<_> = (1..=5).map(|id| Relay::new(HostId(id), SECOND)).collect();
        view.on_roster(Moment(0), roster.clone());
        // The loss-free ticks at the end are too few for the relay to send all reports again unasked.
        for tick in 1..=140 {
            let (now, is_stormy, mut asks, mut sent) = (Moment(0) + TICK * tick, tick <= 80, Vec::new(), Vec::new());
            view.rescope(now, true, &FxHashSet::default(), &mut rng, &mut asks);
            for (to, note) in asks.into_iter().filter(|_| !is_stormy || rng.bool()) {
                if let Note::Subscribe(whole) = note {
                    sent.extend(relays[to.index() - 1].on_subscribe(now, &roster,  SUBSCRIBER, whole).map(|answer| (to, answer)));
                }
            }
            running[rng.usize(..4)] += u32::from(is_stormy);
            for (id, relay) in (1..).map(HostId).zip(&mut relays) {
                (1..).zip(running).for_each(|(host, running)| relay.on_report(now, &roster, HostId(host), &report(now, running)));
                sent.extend(bulletins(relay, now).into_iter().map(|bulletin| (id, Note::Bulletin(bulletin))));
            }
            for (from, note) in sent.into_iter().filter(|_| !is_stormy || rng.bool()) {
                if let Note::Bulletin(bulletin) = note && view.on_bulletin(now, from, &bulletin) {
                    bulletin.reports.iter().for_each(|(host, age, report)| _ = view.on_report(now, *host, report.clone(), *age, 0));
                    roster.at_places(roster.block_of(from), bulletin.unchanged).for_each(|host| view.on_unchanged(now, host));
                }
            }
        }
        prop_assert_eq!([1, 2, 3, 4].map(|host| view.report(HostId(host)).map(|(report, _)| report.load.running)), running.map(Some));
    }
}
