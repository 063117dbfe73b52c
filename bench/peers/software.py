"""What an image, a Python environment and a conda environment add to a task, beside Apptainer and `micromamba run`.

    python3 bench/peers/software.py target/release/apollo

The software is made from this machine's own programs, and nothing is fetched. A peer that is not on the PATH is left out.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

PUBLISH = Path(__file__).resolve().parents[2] / "tests/software/publish.py"
ROUNDS = 7


def run(*words: str | Path) -> None:
    subprocess.run(words, check=True, stdin=subprocess.DEVNULL, capture_output=True)


def timed(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


def through_apollo(apollo: str, *flags: str) -> float:
    """A job of one task is taken off, so that resolving at submit does not count."""

    def job(tasks: int) -> float:
        return timed(lambda: run(apollo, "run", "--quiet", f"--each=i=1-{tasks}", *flags, "--", "true"))

    return (job(1001) - job(1)) / 1000


def in_a_loop(*words: str) -> float:
    return timed(lambda: run("bash", "-ec", 'for _ in {1..20}; do "$@"; done', "-", *words, "/usr/bin/true")) / 20


def compare(apollo: str, folder: Path) -> None:
    run(sys.executable, PUBLISH, "image", "image", "one", "sh", "bash", "true")
    run(sys.executable, PUBLISH, "wheel", ".", "greet", "1.0")
    run(sys.executable, PUBLISH, "conda", "channel", "greet", "1.0")
    Path("requirements.txt").write_text("--no-index\n--find-links greet\ngreet\n")
    Path("environment.yml").write_text(f"channels: ['file://{folder}/channel', nodefaults]\ndependencies: [greet]\n")
    own = {"image": "--image=oci:image", "python": "--python=requirements.txt", "conda": "--conda=environment.yml"}
    peers = {}
    if shutil.which("apptainer"):
        run("apptainer", "build", "--sandbox", "unpacked", "oci:image")
        peers["apptainer exec, unpacked"] = ["apptainer", "exec", "--userns", "unpacked"]
    if shutil.which("micromamba"):
        run("micromamba", "create", "--yes", "--prefix", folder / "prefix", "--file", "environment.yml")
        peers["micromamba run"] = ["micromamba", "run", "--prefix", str(folder / "prefix")]
    for flag in own.values():
        run(apollo, "run", flag, "--", "true")
    times: dict[str, list[float]] = {}
    for _ in range(ROUNDS):
        plain, bare = through_apollo(apollo), in_a_loop()
        times.setdefault("A plain task, in all", []).append(plain)
        for name, flag in own.items():
            times.setdefault(f"Apollo, {name}", []).append(through_apollo(apollo, flag) - plain)
        for name, words in peers.items():
            times.setdefault(name, []).append(in_a_loop(*words) - bare)
    print("Milliseconds that are added to each command, one at a time")
    for name, values in times.items():
        print(f"  {name:<28}{statistics.median(values):>7.2f}  ({min(values):.2f} to {max(values):.2f})")


def main() -> None:
    apollo = os.path.abspath(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(APOLLO_HOME=f"{folder}/home", MAMBA_ROOT_PREFIX=f"{folder}/mamba", APPTAINER_CACHEDIR=folder)
        up = [apollo, "up", "--tethered", "--listen=127.0.0.1:0", "--http=off", "--cpus=1"]
        with subprocess.Popen(up, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as daemon:
            assert daemon.stdout and daemon.stdout.readline(), "the daemon did not start"
            compare(apollo, Path(folder))
            run(apollo, "down")


if __name__ == "__main__":
    main()
