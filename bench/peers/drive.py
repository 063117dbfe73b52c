"""Runs ./tasks.json on HyperQueue or Dask, REPEATS times, and writes the median time to SCRATCH/seconds.

Neither writes a file for each task: on some disks that would cost more than the task.

Usage: drive.py hyperqueue|distributed WORKERS CPUS REPEATS SCRATCH
"""

import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, TypedDict


class Task(TypedDict):
    argv: list[str]
    cpus: int
    after: list[int]


def ends(tasks: list[Task]) -> list[int]:
    awaited = {parent for task in tasks for parent in task["after"]}
    return [number for number in range(len(tasks)) if number not in awaited]


def read_tasks() -> list[Task]:
    tasks: list[Task] = json.loads(Path("tasks.json").read_text())
    return tasks


def on_hyperqueue(workers: int, cpus: int, repeats: int, scratch: Path) -> float:
    from hyperqueue import LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with LocalCluster(server_dir=str(scratch / "server")) as cluster:
        for _ in range(workers):
            cluster.start_worker(WorkerConfig(cores=cpus))
        # The workers fork this process for each task, so the job is built in another to keep it small.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(submit_to_hyperqueue, (workers, cpus, repeats, scratch))


def submit_to_hyperqueue(workers: int, cpus: int, repeats: int, scratch: Path) -> float:
    from hyperqueue import Client, Job
    from hyperqueue.ffi.protocol import ResourceRequest

    def build(tasks: list[Task], end_log: Path) -> Any:
        job = Job()
        if len(tasks) == 1:
            # A file's time is too coarse for one task, so the task tells the time. That leaves out the way back.
            job.program(["date", "+%s.%N"], stdout=str(end_log), stderr=None)
            return job
        added: list[Any] = []
        for task in tasks:
            deps = [added[parent] for parent in task["after"]]
            resources = ResourceRequest(cpus=task["cpus"])
            added.append(job.program(task["argv"], deps=deps, resources=resources, stdout=None, stderr=None))
        # Its `wait` returns only on whole seconds, so the end is read from the log of a last task.
        job.program(["true"], deps=[added[number] for number in ends(tasks)], stdout=str(end_log), stderr=None)
        return job

    client = Client(str(scratch / "server"))
    warm_up = [Task(argv=["sleep", "0.5"], cpus=cpus, after=[])] * workers
    client.wait_for_jobs([client.submit(build(warm_up, scratch / "warm"))])

    def once(end_log: Path) -> float:
        job = build(read_tasks(), end_log)
        start = time.time()
        client.wait_for_jobs([client.submit(job)])
        return float(end_log.read_text() or end_log.stat().st_mtime) - start

    return statistics.median(once(scratch / f"end-{repeat}") for repeat in range(repeats))


def run_captured(argv: list[str], *_parents: None) -> None:
    subprocess.run(argv, capture_output=True, check=True)


def on_dask(workers: int, cpus: int, repeats: int, scratch: Path) -> float:
    from distributed import Client, LocalCluster

    tasks = read_tasks()

    def once(client: Any, prefix: str) -> float:
        graph = {
            f"{prefix}-{number}": (run_captured, task["argv"], *(f"{prefix}-{parent}" for parent in task["after"]))
            for number, task in enumerate(tasks)
        }
        start = time.monotonic()
        client.get(graph, [f"{prefix}-{number}" for number in ends(tasks)])
        return time.monotonic() - start

    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=cpus,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=str(scratch),
    )
    with cluster, Client(cluster) as client:
        client.run(run_captured, ["true"])
        return statistics.median(once(client, f"task{repeat}") for repeat in range(repeats))


def main() -> None:
    package, workers, cpus, repeats, scratch = sys.argv[1:]
    run = {"hyperqueue": on_hyperqueue, "distributed": on_dask}[package]
    seconds = run(int(workers), int(cpus), int(repeats), Path(scratch))
    Path(scratch, "seconds").write_text(str(seconds))


if __name__ == "__main__":
    main()
