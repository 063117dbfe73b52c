"""Runs ./tasks.json on HyperQueue or Dask, and writes the time it took to SCRATCH/seconds.

Usage: drive.py hyperqueue|distributed WORKERS CPUS SCRATCH
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, TypedDict


class Task(TypedDict):
    argv: list[str]
    cpus: int
    after: list[int]


def on_hyperqueue(tasks: list[Task], workers: int, cpus: int, scratch: Path) -> float:
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig
    from hyperqueue.ffi.protocol import ResourceRequest

    def build(tasks: list[Task], logs: Path) -> Any:
        logs.mkdir()
        job = Job()
        added: list[Any] = []
        for number, task in enumerate(tasks):
            added.append(
                job.program(
                    task["argv"],
                    deps=[added[parent] for parent in task["after"]],
                    resources=ResourceRequest(cpus=task["cpus"]),
                    stdout=logs / f"{number}.out",
                    stderr=logs / f"{number}.err",
                )
            )
        return job

    with LocalCluster(server_dir=scratch / "server") as cluster:
        for _ in range(workers):
            cluster.start_worker(WorkerConfig(cores=cpus))
        client = cluster.client()
        warm_up = [Task(argv=["sleep", "0.5"], cpus=cpus, after=[])] * workers
        client.wait_for_jobs([client.submit(build(warm_up, scratch / "warm-up"))])

        # Its `wait` returns only on whole seconds, so the end is read from the log of a last task.
        # That one follows the others where it can without ten thousand edges; else the newest log tells.
        awaited = {parent for task in tasks for parent in task["after"]}
        ends = [number for number in range(len(tasks)) if number not in awaited]
        last = [Task(argv=["true"], cpus=1, after=ends)] if awaited else []
        job = build(tasks + last, scratch / "logs")
        start = time.time()
        client.wait_for_jobs([client.submit(job)])
    return max(log.stat().st_mtime for log in (scratch / "logs").iterdir()) - start


def run_logged(argv: list[str], log: str, *_parents: None) -> None:
    with open(f"{log}.out", "wb") as out, open(f"{log}.err", "wb") as err:
        subprocess.run(argv, stdout=out, stderr=err, check=True)


def on_dask(tasks: list[Task], workers: int, cpus: int, scratch: Path) -> float:
    from distributed import Client, LocalCluster

    graph = {
        f"task-{number}": (
            run_logged,
            task["argv"],
            str(scratch / str(number)),
            *(f"task-{parent}" for parent in task["after"]),
        )
        for number, task in enumerate(tasks)
    }
    awaited = {parent for task in tasks for parent in task["after"]}
    ends = [f"task-{number}" for number in range(len(tasks)) if number not in awaited]
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=cpus,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=str(scratch),
    )
    with cluster, Client(cluster) as client:
        client.run(run_logged, ["true"], str(scratch / "warm-up"))
        start = time.monotonic()
        client.get(graph, ends)
        return time.monotonic() - start


def main() -> None:
    package, workers, cpus, scratch = sys.argv[1:]
    run = {"hyperqueue": on_hyperqueue, "distributed": on_dask}[package]
    seconds = run(json.loads(Path("tasks.json").read_text()), int(workers), int(cpus), Path(scratch))
    Path(scratch, "seconds").write_text(str(seconds))


if __name__ == "__main__":
    main()
