mod scenarios;

use super::*;

#[test]
fn a_sample_of_seeds_passes_and_exercises_every_mechanism() {
    let tally = (0..70).map(|seed| run(seed, None, None).unwrap()).fold(Tally::default(), |sum, tally| sum + tally);
    assert!(!format!("{tally:?}").contains(": 0"), "{tally:?}");
}

#[test]
fn seeds_with_rare_turns_pass() {
    let seeds = [
        (3_230, "a gang under a quota has yet to find enough hosts that see its directory"),
        (6_230, "a job waits for tokens that a service will never give back"),
        (14_845, "the word that a follower has been given up is lost"),
        (17_297, "an unrecorded attempt has followed from values that were then superseded"),
        (20_569, "an agent's manager is deposed, and the next is on the same host"),
        (21_471, "a daemon dies after it has stopped a follower in order to shut down"),
        (22_976, "an agent reaches a manager just before another on its host replaces it"),
        (29_375, "a host is asked for its attempts while one for it awaits its intent"),
        (35_296, "the expected start of a gang passes while one of its hosts has yet to answer"),
        (68_750, "a service waits for the tokens of a long job"),
        (78_617, "a call is released again while the news of its end is on the way"),
        (98_827, "a gang's followers lack an input"),
    ];
    seeds.into_iter().for_each(|(seed, turn)| _ = run(seed, None, None).expect(turn));
}

#[test]
fn two_hundred_managers_with_gangs_all_finish() {
    super::run_crowded(0, None, None).unwrap();
}

#[test]
fn the_checkers_notice_a_broken_epoch_check_or_lease() {
    // Few seeds show it, so each search starts at one that did. It goes on if a change has moved them.
    for (sabotage, first) in [(Sabotage::HostEpoch, 699), (Sabotage::LedgerEpoch, 82), (Sabotage::Freeze, 3)] {
        assert!((first..first + 2_000).any(|seed| run(seed, Some(sabotage), None).is_err()), "{sabotage:?}");
    }
}
