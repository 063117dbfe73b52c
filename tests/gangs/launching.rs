//! `spread` and `mpirun`, and what their processes get.

use super::{hosts_of, sorted};
use crate::harness::namespaces::isolated_hosts;
use crate::harness::{Host, is_alive, run, skip, wait_until};

#[test]
fn spread_runs_a_command_on_each_host_and_fails_with_the_first_that_fails() {
    let [a, _b, _c] = Host::cluster(2);
    let on_three = |script: &str| a.apollo(&["run", "--hosts=3", "-c", script]);
    let said = on_three(
        "echo $APOLLO_HOSTS; export MINE='x y'; spread -- sh -c 'echo $APOLLO_RANK/$APOLLO_SIZE $APOLLO_HOST $MINE'",
    );
    let hosts = hosts_of(&a, "last").remove(0);
    assert_eq!(sorted(&hosts.join("\n")), "a, b, c");
    let ranks = String::from_iter((0..3).map(|rank| format!("{rank}/3 {} x y, ", hosts[rank])));
    assert_eq!(sorted(&said.exits(0).stdout), ranks + &hosts.join(","));

    let five = on_three("seq 3 | spread -n 5 -- sh -c 'echo $APOLLO_RANK.$APOLLO_LOCAL_RANK $(wc -l)'");
    assert_eq!(sorted(&five.exits(0).stdout), "0.0 3, 1.1 0, 2.0 0, 3.1 0, 4.0 0");
    let failing = on_three("spread -- sh -c '[ $APOLLO_RANK != 2 ] || exit 7; sleep 600' || echo $?");
    assert_eq!(failing.exits(0).says("task 2: Exited with exit code 7").stdout, "7\n");
    on_three("spread -- no-such-program").exits(127).says("cannot start no-such-program");
    on_three("spread -- sh -c '[ $APOLLO_RANK = 0 ] || spread -- true'").exits(2).says("spread already");

    let left = on_three("spread -- sh -c 'setsid sleep 600 >/dev/null 2>&1 & echo $!'").exits(0).stdout;
    assert_eq!(left.lines().map(|pid| is_alive(pid.parse().unwrap())).collect::<Vec<_>>(), [false; 3]);
    a.apollo(&["spread", "--", "true"]).exits(2).says("only inside a task");
    a.apollo(&["run", "--hosts=4", "--", "true"]).exits(2).says("4 hosts");
}

#[test]
fn each_sandbox_has_the_inputs_and_what_the_script_made_and_the_outputs_of_all_are_kept() {
    let [a, _b] = Host::cluster(1);
    a.write("in.txt", "given\n");
    let job = r#"[step.both]
        hosts = 2
        sandbox = true
        in.given = "in.txt"
        out.parts = "parts/"
        run = """
        echo made > made.txt; mkdir -p parts
        spread -- sh -c 'cat "$given" made.txt > parts/$APOLLO_RANK; pwd -P >> "$0"' LOG
        cat parts/1; rm made.txt
        touch parts/dropped
        spread -- sh -c 'test ! -e made.txt && { [ $APOLLO_RANK = 0 ] || rm parts/dropped; }'
        """"#;
    a.run_file(&job.replace("LOG", &a.path("dirs"))).exits(0);
    assert_eq!(a.ok(&["logs", "last"]), "given\nmade\n");
    assert_eq!(["parts/0", "parts/1"].map(|part| a.read(part)), ["given\nmade\n"; 2]);
    assert!(!a.dir.join("parts/dropped").exists());
    assert_ne!(a.lines("dirs")[0], a.lines("dirs")[1]);

    let writing = |what: &str| {
        a.apollo(&["run", "--hosts=2", "--sandbox", "-o", "one", "-c", &format!("spread -- sh -c 'echo {what} > one'")])
    };
    writing("same").exits(0);
    writing("$APOLLO_RANK").exits(1).says("one");
    assert_eq!(a.read("one"), "same\n");
}

#[test]
fn steps_that_run_at_once_lose_nothing_of_what_they_write() {
    let [a, _b] = Host::cluster(4);
    let step = "for n in 1 2 3 4 5; do head -c 1000000 /dev/zero >> res/$0; sleep 0.0$(($0 % 7)); done";
    let script = format!("for i in $(seq 24); do srun -N1 -n1 --exclusive sh -c '{step}' $i & done; wait");
    a.ok(&["run", "--hosts=2", "--cpus=4", "--sandbox", "-o", "res/", "-c", &script]);
    let lengths = (1..=24).map(|i| a.dir.join(format!("res/{i}")).metadata().unwrap().len());
    assert_eq!(Vec::from_iter(lengths), [5_000_000; 24]);
}

#[test]
fn sandboxes_stay_alike_whatever_a_script_does_to_their_files() {
    let [a, _b] = Host::cluster(1);
    a.write("cfg", "given\n");
    let script = r#"there() { spread -- sh -ec "[ \$APOLLO_RANK = 0 ] || { $1; }"; }
        mv cfg aside; there 'test ! -e cfg'; mv aside cfg; there 'cat cfg'
        mkdir -p a/b c; chmod 750 c; there 'stat -c %a c'
        rm -r a; echo file > a; rmdir c; ln -s "$PWD/a" c; there 'cat a; test c -ef a'
        rm a; mkdir a; echo inner > a/b; there 'cat c/b; rm -r a; echo back > a'; cat c"#;
    assert_eq!(a.ok(&["run", "--hosts=2", "-i", "cfg", "-c", script]), "given\n750\nfile\ninner\nback\n");
    let twins = "spread -- sh -c 'echo $APOLLO_RANK > one; touch -d @1000 one'";
    a.apollo(&["run", "--hosts=2", "--sandbox", "-o", "one", "-c", twins]).exits(1).says("something else to `");
}

#[test]
fn mpirun_shares_the_threads_and_brings_files_back_after_a_failure_too() {
    let [a, _b] = Host::cluster(2);
    if run(a.program("sh").args(["-c", "command -v mpiexec.mpich"])).code != 0 {
        return skip("this test needs MPICH").unwrap_or(());
    }
    let gang = |words: &[&str]| a.ok(&[&["run", "--hosts=2", "--cpus=2"], words].concat());
    assert_eq!(gang(&["--", "mpiexec.mpich", "printenv", "OMP_NUM_THREADS"]), "1\n".repeat(4));
    assert_eq!(gang(&["-c", "mpiexec.mpich -ppn 1 -n 2 printenv OMP_NUM_THREADS"]), "2\n2\n");
    let failing = "mpiexec.mpich -ppn 1 -n 2 sh -c '[ $PMI_RANK = 0 ] || { echo why > log; exit 3; }' >&2 || cat log";
    assert_eq!(gang(&["--sandbox", "-c", failing]), "why\n");
    assert_eq!(gang(&["-c", "spread -- sh -c 'echo $PET_NODE_RANK' --nnodes 2 | sort"]), "0\n1\n");
}

#[test]
fn each_host_gives_its_own_gpus_and_holds_its_processes_to_the_limit() {
    let mut a = Host::new();
    a.up(&["--name=a", "--cpus=1", "--gpus=4,5"]);
    let _b = a.add(&["--name=b", "--cpus=1", "--gpus=6,7"]);
    a.wait_for_hosts(2);
    let gpus = a.ok(&["run", "--hosts=2", "--gpus=2", "--", "spread", "--", "printenv", "CUDA_VISIBLE_DEVICES"]);
    assert_eq!(sorted(&gpus), "4,5, 6,7");

    let greedy = "spread -- sh -c '[ $APOLLO_RANK = 0 ] || tail /dev/zero' || true; sleep 600";
    let ran = a.apollo(&["run", "--hosts=2", "--mem=50M", "-c", greedy]).exits(137);
    ran.says(&format!("failed on {}: out of memory", hosts_of(&a, "last")[0][1]));
}

#[test]
fn mpich_sums_across_hosts_that_share_nothing_and_the_loss_of_one_reruns_the_task() {
    let source = Host::new();
    source.write("sum.c", crate::slurm::MPI_SUM);
    if run(source.program("sh").args(["-c", "command -v mpiexec.mpich && mpicc.mpich -o sum sum.c"])).code != 0 {
        return skip("this test needs MPICH with its compiler").unwrap_or(());
    }
    let Some((mut hosts, _namespaces)) = isolated_hosts::<4>() else { return };
    hosts[0].up(&["--listen=:7477", "--cpus=0.5"]);
    let token = hosts[0].token();
    hosts[1..].iter_mut().for_each(|host| host.join("10.77.0.1", &token, &["--listen=:7477", "--cpus=1"]));
    hosts.iter().for_each(|host| host.wait_for_hosts(4));
    hosts[0].wait_for_voters(3);
    run(hosts[0].program("cp").arg(source.dir.join("sum")).arg(".")).exits(0);
    let flags = ["--hosts=3", "-i", "sum", "-c"];
    hosts[0].apollo(&[&["run"], &flags[..], &["/usr/bin/mpirun.mpich ./sum"]].concat()).says("by the plain name");
    for launcher in ["mpirun.mpich", "PATH=/usr/bin:$PATH; mpirun.mpich", "spread --", "srun"] {
        assert_eq!(hosts[0].ok(&[&["run"], &flags[..], &[&format!("{launcher} ./sum")]].concat()), "3 ranks, sum 9\n");
    }

    assert_eq!(hosts[0].ok(&[&["run"], &flags[..], &["srun -n5 -m cyclic ./sum"]].concat()), "5 ranks, sum 25\n");

    let waiting = format!("echo $$ >> {}; {}; exec ./sum", source.path("pids"), source.gate("go"));
    source.write("rank", waiting);
    let job = hosts[0].submit(&[&flags[..], &[&format!("mpirun.mpich sh {}", source.path("rank"))]].concat());
    let pids = source.pids("pids", 3);
    hosts[0].wait_for_tasks(&job, "running", 1);
    let lost = hosts_of(&hosts[0], &job)[0][2].clone();
    crate::harness::named(&mut hosts, &lost).crash();
    wait_until("no rank is left", || !pids.iter().any(|&pid| is_alive(pid)));
    source.open("go");
    crate::harness::named(&mut hosts, &lost).up(&["--listen=:7477"]);
    hosts[0].ok(&["wait", &job]);
    assert_eq!((hosts[0].attempts(&job).len(), hosts[0].ok(&["logs", &job]).as_str()), (2, "3 ranks, sum 9\n"));
}
