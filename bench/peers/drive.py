"""Runs ./tasks.json on HyperQueue, Dask or Ray, REPEATS times, and writes the median time to SCRATCH/seconds.

None writes a file for each task: on some disks that would cost more than the task.

Usage: drive.py hq|distributed|ray WORKERS CPUS REPEATS SCRATCH
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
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


def median_time(repeats: int, run: Callable[[int], object]) -> float:
    def once(repeat: int) -> float:
        start = time.monotonic()
        run(repeat)
        return time.monotonic() - start

    return statistics.median(map(once, range(repeats)))


def hyperqueue_commands(tasks: list[Task], scratch: Path) -> list[list[str]]:
    """What a user would type: an array if the tasks are alike, and else a job file."""
    first = tasks[0]
    if all(task == first for task in tasks):
        flags = ["--wait", "--stdout=none", "--stderr=none", f"--cpus={first['cpus']}"]
        return [["submit", *flags, *([f"--array=1-{len(tasks)}"] if len(tasks) > 1 else []), "--", *first["argv"]]]
    entries = (
        f"[[task]]\nid = {number}\ncommand = {json.dumps(task['argv'])}\ndeps = {task['after']}\n"
        f"stdout = 'none'\nstderr = 'none'\n[[task.request]]\nresources = {{ cpus = {task['cpus']} }}\n"
        for number, task in enumerate(tasks)
    )
    (scratch / "hq.toml").write_text("".join(entries))
    return [["job", "submit-file", str(scratch / "hq.toml")], ["job", "wait", "last"]]


def on_hyperqueue(workers: int, cpus: int, repeats: int, scratch: Path) -> float:
    os.environ["HQ_SERVER_DIR"] = str(scratch / "server")

    def hq(*words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["hq", *words], capture_output=True, text=True, check=False)

    def wait_until(condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 30
        while not condition():
            if time.monotonic() > deadline:
                sys.exit("HyperQueue did not start")
            time.sleep(0.05)

    with contextlib.ExitStack() as stack:

        def start(*words: str) -> None:
            process = subprocess.Popen(["hq", *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)

        start("server", "start")
        wait_until(lambda: hq("server", "info").returncode == 0)
        for _ in range(workers):
            start("worker", "start", f"--cpus={cpus}", "--overview-interval=0s")
        wait_until(lambda: len(json.loads(hq("--output-mode=json", "worker", "list").stdout)) == workers)
        commands = hyperqueue_commands(read_tasks(), scratch)

        def run(_: int) -> None:
            for command in commands:
                hq(*command).check_returncode()

        return median_time(repeats, run)


def run_captured(argv: list[str], *_parents: None) -> None:
    subprocess.run(argv, capture_output=True, check=True)


def on_dask(workers: int, cpus: int, repeats: int, scratch: Path) -> float:
    from distributed import Client, LocalCluster

    tasks = read_tasks()

    def run(client: Any, prefix: str) -> None:
        graph = {
            f"{prefix}-{number}": (run_captured, task["argv"], *(f"{prefix}-{parent}" for parent in task["after"]))
            for number, task in enumerate(tasks)
        }
        client.get(graph, [f"{prefix}-{number}" for number in ends(tasks)])

    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=cpus,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=str(scratch),
    )
    with cluster, Client(cluster) as client:
        client.run(run_captured, ["true"])
        return median_time(repeats, lambda repeat: run(client, f"task{repeat}"))


def on_ray(workers: int, cpus: int, repeats: int, _: Path) -> float:
    """All the CPUs are on one node, which is the fastest that Ray can be."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    tasks = read_tasks()
    remote = {width: ray.remote(num_cpus=width)(run_captured) for width in {1, *(task["cpus"] for task in tasks)}}

    def run(_: int) -> None:
        results: list[Any] = []
        for task in tasks:
            results.append(remote[task["cpus"]].remote(task["argv"], *(results[parent] for parent in task["after"])))
        ray.get([results[number] for number in ends(tasks)])

    # The paths of its sockets must be short.
    with tempfile.TemporaryDirectory() as own:
        size = workers * cpus
        ray.init(num_cpus=size, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=own)
        try:
            # Every worker is started first.
            ray.get([remote[1].remote(["sleep", "3"]) for _ in range(size)])
            return median_time(repeats, run)
        finally:
            ray.shutdown()


def main() -> None:
    package, workers, cpus, repeats, scratch = sys.argv[1:]
    run = {"hq": on_hyperqueue, "distributed": on_dask, "ray": on_ray}[package]
    seconds = run(int(workers), int(cpus), int(repeats), Path(scratch))
    Path(scratch, "seconds").write_text(str(seconds))


if __name__ == "__main__":
    main()
