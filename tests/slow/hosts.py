"""Real daemons on loopback, for the slow checks."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path


def wait_until(what, condition, patience=120):
    """Gives the condition's first true value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.1)
    return value


class Host:
    def __init__(self, binary, root, name):
        self.binary, self.name = Path(binary).resolve(), name
        self.home, self.work = root / name, root / "work"
        self.work.mkdir(exist_ok=True)

    def run(self, *words, binary=None, **variables):
        command = [binary or self.binary, "--home", self.home, *words]
        done = subprocess.run(
            command, cwd=self.work, env=os.environ | variables, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, f"{words}: {done.stderr}"
        return done.stdout

    def json(self, *words, **options):
        return json.loads(self.run("--json", *words, **options))

    def up(self, *flags, **variables):
        greeting = self.json("up", "--detach", *flags, **variables)
        self.pid, self.address = greeting["pid"], greeting["address"]

    def submit(self, *words):
        return self.run("submit", *words).strip()

    def attempts(self, job):
        return [attempt for task in self.json("tasks", job) for attempt in task["attempts"]]

    def lines(self, path):
        path = self.work / path
        return path.read_text().splitlines() if path.exists() else []


@contextlib.contextmanager
def cluster(binary, names, cpus, more_flags=lambda name: []):
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        hosts = [Host(binary, Path(root).resolve(), name) for name in names]
        for host in hosts:
            flags = [
                f"--name={host.name}",
                f"--cpus={cpus}",
                "--listen=127.0.0.1:0",
                "--http=off",
                *more_flags(host.name),
            ]
            if host is hosts[0]:
                host.up(*flags)
            else:
                host.up(*flags, "--join", hosts[0].address, APOLLO_TOKEN=hosts[0].run("token").strip())
            stack.callback(host.run, "down", "--now")
        yield hosts
