//! Clusters that use relays. Their blocks have eight hosts, and a sample is two blocks.

use apollo_shared::model::time::Moment;

use super::*;
use crate::meter::{LEADER, Meter, Traffic, VOTERS};

fn large(hosts: u32, cpus: u32) -> Setup {
    Setup { tuning: Tuning::default().with_blocks_of(8), ..Setup::new(hosts, cpus) }
}

#[test]
fn one_job_fills_a_cluster_of_many_times_its_sample() {
    let wide = job("axes.i.range = '1-400'\nstep.work = { each = ['i'], estimate = '20s' }");
    let took = job_time(&large(100, 4), &[wide]);
    assert!(took < 23.0, "{took}");
}

#[test]
fn under_the_same_load_a_host_has_no_more_traffic_or_connections_in_a_cluster_four_times_the_size() {
    let measure = |hosts: u32| {
        let (mut setup, span) = (large(hosts, 2), Micros::from_secs(6));
        // A gateway has a share of all hosts.
        setup.tuning.gateways = usize::MAX;
        let one = |number| Job {
            arrival: Micros::from_secs(1) * u64::from(number) / u64::from(hosts),
            ..job(
                "axes.i.range = '1-8'\nstep = { a = { each = ['i'], estimate = '4s' }, b = { each = ['i'], after = ['a'], estimate = '4s' } }",
            )
        };
        let (jobs, mut meter) = (
            Vec::from_iter((0..hosts / 8).map(one)),
            Meter::new(hosts as usize, Moment(0) + span / 3..Moment(0) + span),
        );
        apollo::run(World::new(&setup, &jobs, None).keeping_segments(span), Some(&Groups::new()), Some(&mut meter))
            .unwrap();
        let mean = |part: fn(&Traffic) -> u64| meter.hosts.iter().map(part).sum::<u64>() as f64 / f64::from(hosts);
        let most = meter.hosts[VOTERS..].iter().map(|host| host.connections).max().unwrap();
        (mean(|host| host.bytes), mean(|host| host.connections), most)
    };
    let (small, large) = (measure(64), measure(256));
    assert!(large.0 < 1.25 * small.0 && large.1 < 1.25 * small.1 && large.2 <= 32, "{small:?} {large:?}");
}

#[test]
fn with_gateways_the_leader_has_no_more_connections_in_a_larger_cluster_and_gets_records_once() {
    let measure = |hosts: u32| {
        let (setup, span) = (large(hosts, 2), Micros::from_secs(8));
        let one = |number: u32| Job {
            arrival: Micros::from_millis(number.into()),
            ..job("axes.i.range = '1-200'\nstep.a = { each = ['i'], estimate = '1s', max_parallel = 16 }")
        };
        let jobs = Vec::from_iter((0..hosts / 16).map(one));
        let mut meter = Meter::new(hosts as usize, Moment(0) + span / 2..Moment(0) + span);
        apollo::run(World::new(&setup, &jobs, None).keeping_segments(span), Some(&Groups::new()), Some(&mut meter))
            .unwrap();
        assert!(meter.writes.task_records > 0 && meter.hosts[1].bytes > meter.writes.sent_bytes, "{:?}", meter.writes);
        assert!(meter.writes.sent_bytes < meter.writes.bytes, "{:?}", meter.writes);
        meter.hosts[LEADER].connections
    };
    // The other four voters and the two gateways, one of which is a voter.
    assert_eq!((measure(64), measure(256)), (5, 5));
}

#[test]
fn with_gateways_the_voters_run_tasks_only_when_the_other_hosts_are_full() {
    // Jobs are submitted through random hosts, some of them voters.
    let on_voters = |count: u64, tasks: u32| {
        let one = |number| Job {
            arrival: Micros::from_secs(15) * number,
            ..job(&format!("axes.i.range = '1-{tasks}'\nstep.a = {{ each = ['i'], estimate = '10s' }}"))
        };
        let (setup, jobs) = (large(24, 1), Vec::from_iter((0..count).map(one)));
        let outcome = apollo::run(World::new(&setup, &jobs, None).keeping_segments(Micros::from_secs(600)), None, None);
        outcome.unwrap().segments.iter().filter(|segment| segment.host < VOTERS).count()
    };
    assert_eq!([on_voters(20, 3), on_voters(1, 24)], [0, VOTERS]);
}
