//! Slurm's commands, as scripts and people use them.

mod accounting;
mod engines;
mod manuals;
mod steering;
mod steps;

use std::path::Path;
use std::process::Command;

pub use self::steps::MPI_SUM;
use crate::harness::{Host, Ran, run, wait_until};

/// A command that finds the shims on its `PATH`.
fn with_shims(host: &Host, program: &str) -> Command {
    let bin = host.root.path().join("bin");
    if !bin.exists() {
        host.apollo(&["shims", bin.to_str().unwrap()]).exits(0).says("export PATH=");
    }
    let mut command = host.program(program);
    command.env("PATH", format!("{}:{}", bin.display(), std::env::var("PATH").unwrap()));
    command
}

#[track_caller]
pub fn sh(host: &Host, line: &str) -> Ran {
    run(with_shims(host, "bash").args(["-c", line]))
}

/// Gives the job's id.
#[track_caller]
pub fn sbatch(host: &Host, words: &str) -> String {
    sh(host, &format!("sbatch --parsable {words}")).exits(0).stdout.trim().into()
}

/// Runs `script` in bash as a job with these options, and gives its output.
#[track_caller]
pub fn output_of(host: &Host, options: &str, script: &str) -> String {
    host.write("script", format!("#!/bin/bash\n{script}\n"));
    let ran = sh(host, &format!("sbatch --quiet --wait -o out {options} script; status=$?; cat out; exit $status"));
    ran.exits(0).stdout
}

#[track_caller]
pub fn wait_for_queue(host: &Host, flags: &str, expected: &[&str]) {
    let listed = || sh(host, &format!("squeue -h -o '%i %t' -t all {flags}")).exits(0).stdout;
    wait_until(&format!("the queue is {expected:?}"), || listed().lines().eq(expected.iter().copied()));
}

#[test]
fn ten_batch_scripts_run_unchanged() {
    let mut host = Host::new();
    host.up(&["--name=a", "--cpus=16", "--mem=8G", "--gpus=4,5"]);
    let scripts = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/slurm/scripts");
    host.write("samples.txt", "ash\nbeech\ncedar\nelm\nfir\noak\n");
    host.write("project/.keep", "");
    host.write("checkpoint.out", "earlier\n");
    let names =
        ["hello", "threads", "array", "ranks", "gpu", "arguments", "short-flags", "checkpoint", "scratch", "chain"];
    for (id, name) in (1..).zip(names) {
        let ran = sh(&host, &format!("GREETING=hi sbatch '{}/{name}.sbatch' 'a b' --mem", scripts.display())).exits(0);
        assert_eq!((ran.stdout, ran.stderr), (format!("Submitted batch job {id}\n"), String::new()));
    }
    (1..=10).for_each(|id| _ = host.ok(&["wait", &id.to_string()]));
    host.ok(&["wait", host.read("chain.out").trim()]);

    let user = sh(&host, "squeue -h -t all -j 1 -o %u").stdout;
    let expected = [
        ("hello-1.out", "job 1 is hello in short, and says hi\n"),
        ("threads.out", "2 threads in 512 MiB\n"),
        ("logs/align_3_4.out", "elm is 4 of 6 in 3\n"),
        ("ranks.out", "0\n1\none step on 4 CPUs\n"),
        ("gpu.a.out", "train model on device 4\n"),
        ("arguments.out", "<a b><--mem>"),
        (&format!("{}.a.out", user.trim()), "1 node, 1 task, on a\n"),
        ("checkpoint.out", "earlier\nsaved\n"),
        ("project/slurm-9.out", "in project, with no greeting\n"),
        ("order.txt", "first\nsecond\nthird\n"),
    ];
    expected.iter().for_each(|(file, text)| assert_eq!(host.read(file), *text, "{file}"));
    assert!(host.read("threads.err").ends_with("a warning\n"));
    let asked = sh(&host, "squeue -h -t all -j 1,2,4 -o '%C %m %l'").stdout;
    assert_eq!(asked, "1 N/A 10:00\n2 512M 1-02:30:00\n4 400M UNLIMITED\n");
}

#[test]
fn a_script_saved_on_windows_runs_and_is_copied_at_submit() {
    let host = Host::alone(1);
    let script = "\u{feff}#!/bin/bash\r\n#SBATCH -o out.txt\r\nif true; then\r\n echo \"<$1>\"\r\nfi\r\n\r\n\r\n";
    host.write("job.sh", script);
    let before = sbatch(&host, &format!("--wrap \"{}\"", host.gate("go")));
    let job = sbatch(&host, &format!("-d afterok:{before} job.sh x"));
    assert_eq!(host.read("job.sh"), script);
    host.write("job.sh", "#!/bin/sh\nexit 1\n");
    assert_eq!(sh(&host, &format!("squeue -h -j {job} -o '%t %R'")).stdout, "PD (Dependency)\n");
    host.open("go");
    host.ok(&["wait", &job]);
    assert_eq!(host.read("out.txt"), "<x>\n");
}

#[test]
fn the_folder_of_an_output_is_made_and_a_start_up_error_shows_in_the_status() {
    let host = Host::alone(1);
    sh(&host, r"printf '#!/bin/sh\n#SBATCH -o logs/%%j.out\necho fine' | sbatch --wait").exits(0);
    assert_eq!(host.read("logs/1.out"), "fine\n");
    host.write("taken", "");
    sh(&host, "sbatch --wait -o taken/%j.out --wrap true").exits(125).says("cannot write");
    assert!(host.ok(&["status", "2"]).contains("cannot write"));
    sh(&host, "sbatch --wait --wrap 'echo my last words >&2; exit 7'").exits(7);
    assert!(host.ok(&["status", "3"]).contains("| my last words"));
    sh(&host, r"printf '#!/no/such/shell\n' | sbatch --wait").exits(127);
    assert!(host.ok(&["status", "4"]).contains("/no/such/shell"));
}

#[test]
fn what_cannot_be_done_is_refused_and_leaves_no_job() {
    let mut host = Host::new();
    host.up(&["--name=a", "--cpus=2", "--label=partition=short"]);
    let cases = [
        ("sbatch --nodes=2 --wrap true", "2 hosts"),
        ("sbatch --deadline=noon --wrap true", "--deadline cannot be honoured"),
        ("sbatch -c 64 --wrap true", "no host"),
        ("sbatch -p long --wrap true", "they have short"),
        ("sbatch -d afterok:99 --wrap true", "99"),
        ("sbatch missing.sh", "missing.sh"),
        ("sbatch < /dev/null", "empty"),
        ("salloc --no-shell", "--no-shell"),
        ("squeue -o %y", "no field %y"),
        ("squeue -j 99", "Invalid job id"),
        ("scancel", "No job identification"),
        ("scancel 99", "99"),
    ];
    cases.iter().for_each(|(line, text)| assert_eq!(sh(&host, line).exits(1).says(text).stdout, ""));
    assert!(!sh(&host, "sbatch -c 64 --wrap true").stderr.contains("--wait-for-hosts"));
    sh(&host, "sbatch --test-only -p short --wrap true").exits(0);
    assert!(host.list(&["jobs"]).is_empty());

    host.write("slurm/sbatch", "the real one");
    host.apollo(&["shims", "slurm"]).exits(2).says("is there already");
    assert_eq!(host.read("slurm/sbatch"), "the real one");
    host.ok(&["shims", host.root.path().join("bin").to_str().unwrap()]);
}

#[test]
fn the_members_of_an_array_are_listed_and_cancelled_one_by_one() {
    let host = Host::alone(4);
    sbatch(&host, &format!("--array=2-12:2%2 --wrap \"{}\"", host.gate("go")));
    wait_for_queue(&host, "", &["1_2 R", "1_4 R", "1_6 PD", "1_8 PD", "1_10 PD", "1_12 PD"]);
    assert!(sh(&host, "squeue").stdout.contains("1_[6,8,10,12]"));
    sh(&host, "scancel 1_3").exits(1).says("no such member");
    sh(&host, "scancel 1_2 '1_[7-10]'").exits(0);
    wait_for_queue(&host, "", &["1_2 CA", "1_4 R", "1_6 R", "1_8 CA", "1_10 CA", "1_12 PD"]);
    sh(&host, "scancel -t PD").exits(0);
    host.open("go");
    wait_for_queue(&host, "", &["1_2 CA", "1_4 CD", "1_6 CD", "1_8 CA", "1_10 CA", "1_12 CA"]);
    assert_eq!(sh(&host, "for id in 1_2 1_4; do apollo-snakemake-status $id; done").stdout, "failed\nsuccess\n");
    assert!(!host.dir.join("slurm-1_8.out").exists());
}

#[test]
fn a_filter_cancels_only_jobs_from_sbatch() {
    let host = Host::alone(4);
    host.submit(&["--name=x", "--", "sleep", "600"]);
    ["x", "y"].iter().for_each(|name| _ = sbatch(&host, &format!("-J {name} --wrap 'sleep 600'")));
    sh(&host, "scancel --name x").exits(0);
    wait_for_queue(&host, "", &["1 R", "2 CA", "3 R"]);
    sh(&host, "scancel --me").exits(0);
    wait_for_queue(&host, "", &["1 R", "2 CA", "3 CA"]);
    wait_for_queue(&host, "--me", &["2 CA", "3 CA"]);
}

#[test]
fn export_env_gives_a_job_the_submitters_environment_but_not_the_token() {
    let [a, _b] = Host::cluster(1);
    let show = |flags: &[&str]| {
        let args = [&["run", "--on=name=b"], flags, &["-c", r#"echo "${MINE-none} ${APOLLO_TOKEN-none}""#]].concat();
        run(a.command(&args).env("MINE", "a b").env("APOLLO_TOKEN", a.token())).exits(0).stdout
    };
    assert_eq!([show(&[]), show(&["--export-env"])], ["none none\n", "a b none\n"]);
    let mut submit = a.command(&["run", "--export-env", "-c", r#"echo "${APOLLO_KEY-none}""#]);
    assert_eq!(run(submit.env("APOLLO_KEY", "to-be-withheld")).exits(0).stdout, "none\n");
}

#[test]
fn a_job_gets_the_variables_that_it_asks_for_and_copies_share_its_threads() {
    let host = Host::alone(4);
    let said = |line: &str| sh(&host, &format!("{line} --quiet --wait -o out && cat out")).exits(0).stdout;
    let threads = "--wrap 'echo $OMP_NUM_THREADS; srun printenv OMP_NUM_THREADS' -n 2 -c 2";
    assert_eq!(said(&format!("env -u OMP_NUM_THREADS sbatch {threads}")), "4\n2\n2\n");
    assert_eq!(said(&format!("OMP_NUM_THREADS=1 sbatch {threads}")), "1\n1\n1\n");

    // A private daemon has the environment of the command that started it.
    let private = Host::new();
    let line = "SECRET=x sbatch --quiet --wait -o out --export=NONE --wrap 'echo ${SECRET-none}' && cat out";
    assert_eq!(sh(&private, line).exits(0).stdout, "none\n");
}

#[test]
fn afterany_waits_for_a_cancelled_jobs_processes_and_afterok_of_a_failed_one_is_cancelled() {
    let host = Host::alone(4);
    sbatch(&host, "--wrap 'trap \"sleep 1; touch saved; exit\" TERM; touch trapped; sleep 600 & wait'");
    sbatch(&host, "-d afterany:1 --wrap 'test -e saved'");
    wait_until("the trap is set", || host.dir.join("trapped").exists());
    sh(&host, "scancel 1 && sbatch -d afterany:1 --wrap 'test -e saved' && sbatch -d afterok:1 --wrap true").exits(0);
    wait_for_queue(&host, "", &["1 CA", "2 CD", "3 CD", "4 CA"]);
    assert!(host.ok(&["status", "4"]).contains("after job 1, which did not succeed"));
}
