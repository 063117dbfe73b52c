//! Homes that releases have stored. Every later release has to open each of them whole.
//!
//! For a new stored format, `cargo test store_a_home -- --ignored` adds one. Never replace one that has been released.

use std::path::{Path, PathBuf};

use apollo_shared::codec::STORED;

use crate::harness::{Host, run, text};

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/homes")
}

const PIPELINE: &str = r#"
name = "pipeline"
axes.i = [1, 2]
step.make = { each = ["i"], in.given = "given", out.part = "parts/{i}", run = 'echo made $i; { cat given; echo $i; } > "$part"' }
step.join = { in.parts = "parts/{i}", out.all = "all", once = true, run = 'cat "${parts[@]}" > all' }"#;

/// A job that succeeded, one that failed, one that is half done, and a backup. The daemon is then killed, so that part
/// of it is only in Raft's log.
#[test]
#[ignore = "it writes a fixture"]
fn store_a_home() {
    let mut host = Host::new();
    host.up(&["--name=stored", "--cpus=2", "--mem=1G"]);
    host.ok(&["retention", "--age=3650d"]);
    host.write("given", "given\n");
    host.run_file(PIPELINE).exits(0);
    host.apollo(&["run", "--name=flaky", "-i", "given", "-c", "echo try $APOLLO_ATTEMPT >&2; [ $APOLLO_ATTEMPT = 2 ]"])
        .exits(1);
    host.write("job.toml", PIPELINE.replace("once = true", "on.later = 'yes'").replace("pipeline", "half done"));
    host.wait_for_tasks(&host.submit(&["--wait-for-hosts", "job.toml"]), "succeeded", 2);
    host.ok(&["backup", host.home.join("backup").to_str().unwrap()]);
    host.kill();
    let archive = fixtures().join(format!("format-{}.tar.gz", STORED.version));
    let parts = ["membership", "ledger.redb", "store", "logs", "last-job", "backup"];
    run(host
        .program("tar")
        .args(["--owner=0", "--group=0", "--numeric-owner", "-C"])
        .arg(&host.home)
        .arg("-czf")
        .arg(archive)
        .args(parts))
    .exits(0);
}

#[test]
fn every_stored_home_opens_whole_and_its_jobs_go_on() {
    let archives: Vec<_> = fixtures().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(archives.contains(&fixtures().join(format!("format-{}.tar.gz", STORED.version))));
    for archive in archives {
        let (mut host, mut restored) = (Host::new(), Host::new());
        std::fs::create_dir(&host.home).unwrap();
        run(host.program("tar").arg("--no-same-owner").arg("-C").arg(&host.home).arg("-xzf").arg(archive)).exits(0);
        host.up(&["--label=later=yes"]);
        let states = |host: &Host| {
            host.list(&["jobs"])
                .iter()
                .map(|job| format!("{} {}", text(&job["name"]), text(&job["state"])))
                .collect::<Vec<_>>()
        };
        assert_eq!(
            (host.name(), &states(&host)[..2]),
            ("stored".into(), &["pipeline succeeded".to_owned(), "flaky failed".to_owned()][..])
        );
        assert_eq!(
            (host.ok(&["logs", "1", "make"]), host.ok(&["logs", "2", "--stderr"])),
            ("made 1\nmade 2\n".into(), "try 1\n".into())
        );
        host.ok(&["retry", "2"]);
        host.ok(&["wait", "2"]);
        for job in ["1", "last"] {
            host.ok(&["wait", job]);
            host.ok(&["get", job, job]);
            assert_eq!(
                (host.read(&format!("{job}/all")), host.attempts(job).len()),
                ("given\n1\ngiven\n2\n".into(), 3)
            );
        }
        restored.ok(&["restore", host.home.join("backup").to_str().unwrap()]);
        restored.up(&[]);
        assert_eq!(states(&restored), ["pipeline succeeded", "flaky failed", "half done running"]);
    }
}
