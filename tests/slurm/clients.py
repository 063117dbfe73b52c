"""Drives real programs that expect Slurm. Each runs a job, sees a failing one as failed, and cancels one.

    python clients.py APOLLO NAME...

It starts a daemon of its own, in a temporary directory. Run it in a new network namespace, since they listen on every address.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def wait_until(what, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.1)


def states():
    return subprocess.check_output(["squeue", "-h", "-t", "all", "-o", "%t"], text=True).split()


def wait_for_last(state):
    wait_until(f"the last job is {state}", lambda: states()[-1:] == [state])


def interrupt(command):
    """Starts a workflow, and sends it a Ctrl-C once its job runs."""
    before = len(states())
    with subprocess.Popen(command) as process:
        wait_until("its job runs", lambda: len(states()) > before and states()[-1] == "R")
        time.sleep(3)
        process.send_signal(2)
    wait_for_last("CA")


def submitit():
    import submitit

    class Counter(submitit.helpers.Checkpointable):
        starts = 0

        def __call__(self):
            self.starts += 1
            Path("counting").touch()
            time.sleep(600 if self.starts == 1 else 0)
            return self.starts

    executor = submitit.AutoExecutor(folder="log_test")
    assert executor.cluster == "slurm"
    executor.update_parameters(timeout_min=4)
    assert executor.submit(lambda a, b: a + b, 5, 7).result() == 12
    assert [job.result() for job in executor.map_array(pow, [2, 3], [2, 2])] == [4, 9]
    assert "ZeroDivisionError" in str(executor.submit(lambda: 1 / 0).exception())
    wait_for_last("F")

    counting = executor.submit(Counter())
    wait_until("it counts", Path("counting").exists)
    counting._interrupt()
    assert counting.result() == 2

    sleeping = executor.submit(time.sleep, 600)
    wait_until("it runs", lambda: sleeping.get_info(mode="force").get("State") == "RUNNING")
    sleeping.cancel()
    wait_until("it is cancelled", lambda: sleeping.get_info(mode="force")["State"] == "CANCELLED")


def snakemake():
    rules = {"good": "echo made > {output}", "bad": "exit 3", "slow": "sleep 600"}
    text = "".join(f"rule {name}:\n  output: '{name}.txt'\n  shell: '{line}'\n" for name, line in rules.items())
    Path("Snakefile").write_text(text)
    # By default it first looks at a job after 40 s.
    command = ["snakemake", "--executor=slurm", "--jobs=2", "--slurm-init-seconds-before-status-checks=1"]
    command += ["--seconds-between-status-checks=1"]
    subprocess.run([*command, "good"], check=True)
    assert Path("good.txt").read_text() == "made\n"
    failed = subprocess.run([*command, "bad"], check=False, capture_output=True, text=True)
    assert failed.returncode != 0 and "FAILED" in failed.stderr + failed.stdout, failed.stderr
    interrupt([*command, "slow"])


def parsl():
    import parsl
    from parsl.app.errors import BashExitFailure
    from parsl.executors import HighThroughputExecutor
    from parsl.jobs.states import JobState
    from parsl.launchers import SrunLauncher
    from parsl.providers import SlurmProvider

    provider = SlurmProvider(launcher=SrunLauncher())
    with parsl.load(parsl.Config(executors=[HighThroughputExecutor(address="127.0.0.1", provider=provider)])):
        assert parsl.python_app(lambda x: x * 2)(21).result() == 42
        assert isinstance(parsl.bash_app(lambda: "exit 3")().exception(), BashExitFailure)
    wait_for_last("CA")
    provider = SlurmProvider()
    provider.script_dir = os.getcwd()
    failing = provider.submit("kill -KILL $$", 1)
    wait_until("it has failed", lambda: provider.status([failing])[0].state == JobState.FAILED)


def psij():
    from psij import Job, JobExecutor, JobSpec, JobState

    executor = JobExecutor.get_instance("slurm")
    jobs = [
        Job(JobSpec(executable=f"/bin/{words[0]}", arguments=words[1:]))
        for words in (["date"], ["false"], ["sleep", "600"])
    ]
    for job in jobs:
        executor.submit(job)
    assert [job.wait().state for job in jobs[:2]] == [JobState.COMPLETED, JobState.FAILED]
    jobs[2].cancel()
    assert jobs[2].wait().state == JobState.CANCELED
    wait_for_last("CA")


def toil():
    Path("hello.py").write_text("""
import sys, time
from toil.common import Toil
from toil.job import Job

def hello(what):
    time.sleep(600 if what == "slow" else 0)
    return f"Hello, {1 / (what != 'bad')}"

if __name__ == "__main__":
    options = Job.Runner.getDefaultArgumentParser().parse_args(sys.argv[2:])
    with Toil(options) as toil:
        print(toil.start(Job.wrapFn(hello, sys.argv[1], memory="1G", cores=1, disk="1G")))
""")

    def command(what):
        return [sys.executable, "hello.py", what, f"store-{what}", "--batchSystem=slurm", "--retryCount=0"]

    assert "Hello, 1.0" in subprocess.check_output(command("good"), text=True)
    failed = subprocess.run(command("bad"), check=False, capture_output=True, text=True)
    assert failed.returncode != 0 and "ZeroDivisionError" in failed.stderr, failed.stderr
    interrupt(command("slow"))


def dask():
    from dask.distributed import Client
    from dask_jobqueue import SLURMCluster

    with SLURMCluster(cores=1, memory="1GB", interface="lo") as cluster, Client(cluster) as client:
        cluster.scale(jobs=1)
        assert client.submit(lambda x: x + 1, 10).result(timeout=120) == 11
        assert isinstance(client.submit(lambda: 1 / 0).exception(), ZeroDivisionError)
    wait_until("its worker has ended", lambda: states()[-1] in ("CA", "CD"))


def main(apollo, here):
    os.chdir(here)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    tools = [f"{here}/bin", os.path.dirname(sys.executable), os.environ["PATH"]]
    os.environ.update(APOLLO_HOME=f"{here}/home", HOME=here, PATH=os.pathsep.join(tools))
    subprocess.run([apollo, "shims", "bin"], check=True)
    up = [apollo, "up", "--tethered", "--listen=127.0.0.1:0", "--http=off", "--cpus=4", "--mem=16G"]
    with subprocess.Popen(up, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as daemon:
        daemon.stdout.readline()
        try:
            for name in sys.argv[2:]:
                globals()[name]()
                print(f"{name} works", flush=True)
        finally:
            subprocess.run([apollo, "down", "--now"], check=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        main(os.path.abspath(sys.argv[1]), folder)
