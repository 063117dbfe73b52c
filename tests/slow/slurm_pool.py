"""Runs a job of 200 tasks on a pool of a real Slurm, whose allocations last two minutes. It takes about six minutes.

The arguments are a binary, and a folder in which Slurm's packages are unpacked. This must be the first process of new
network, mount, UTS and PID namespaces, so that Slurm touches nothing of the machine and ends with it.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from hosts import cluster, wait_until
from real_slurm import shell, start_slurm

BINARY, UNPACKED = (Path(path).resolve() for path in sys.argv[1:])

JOB = """
axes.i.range = "1-100"

[step.make]
each = ["i"]
out.made = "made/{i}"
run = 'sleep $((4 + i % 5)); echo $i | tee "$made"'

[step.square]
each = ["i"]
in.made = "made/{i}"
out.square = "squares/{i}"
run = 'sleep $((4 + i % 5)); n=$(cat "$made"); echo $((n * n)) > "$square"'
"""


def states():
    return shell("squeue --noheader --states=all --sort=i --format=%T").split()


def whole_job(login):
    (login.work / "job.toml").write_text(JOB)
    job = login.submit("job.toml")
    wait_until("the job ends", lambda: login.json("status", job)["ended_at"], patience=900)
    attempts = login.attempts(job)
    assert [attempt["outcome"] for attempt in attempts] == ["succeeded"] * 200, login.run("tasks", job)
    wait_until("no allocation is left", lambda: set(states()) <= {"COMPLETED", "CANCELLED"})
    wait_until("the hosts are forgotten", lambda: len(login.json("hosts")) == 1)
    login.run("get", job)
    assert all(login.lines(f"squares/{i}") == [str(i * i)] for i in range(1, 101))
    assert all(login.run("logs", job, f"make[i={i}]") == f"{i}\n" for i in range(1, 101))
    used = len({attempt["host"] for attempt in attempts})
    assert used > 3, "the job did not outlast the first allocations"
    print(
        f"200 tasks ran once each on {used} hosts. All results and logs are there. Slurm's jobs: {' '.join(states())}."
    )


def cancelled_allocation(login):
    """Slurm signals the tasks as well as the daemon, and this task then exits with 0 and half a result."""
    script = "trap 'exit 0' TERM; echo half > result; sleep 15 & wait; echo whole > result"
    job = login.submit("-o", "result", "-c", script)
    host = wait_until("it runs", lambda: login.attempts(job))[0]["host"]
    shell(f"sleep 1; scancel {host.rpartition('-')[2]}")
    login.run("wait", job)
    login.run("get", job)
    assert login.lines("result") == ["whole"], login.attempts(job)
    print("A task whose allocation was cancelled ran again in another.")


def unusable_binary(login, binary):
    wait_until("no allocation is left", lambda: "RUNNING" not in states())
    binary.chmod(0o644)
    login.binary = BINARY
    login.submit("--", "true")
    trouble = wait_until("the pool says why", lambda: login.json("pool", "list")[0]["trouble"])
    assert "cannot run Apollo" in trouble, trouble
    print(login.run("pool", "list"), end="")


start_slurm(UNPACKED, ["node"], cpus=6, time_limit=10)
with tempfile.TemporaryDirectory() as folder:
    copy = Path(shutil.copy(BINARY, Path(folder) / "apollo"))
    with cluster(copy, ["login"], 0.5) as (login,):
        flags = ["--time=2", "--cpus-per-task=2", "--mem=500M", f"--output={folder}/%j.log"]
        login.run("pool", "add", "short", "--slurm", "--max=4", "--idle=10s", "--", *flags)
        try:
            whole_job(login)
            cancelled_allocation(login)
            unusable_binary(login, copy)
        except AssertionError:
            print(shell(f"tail -n 30 /run/slurm/*.log {login.home}/daemon.log {folder}/*.log || true"))
            raise
