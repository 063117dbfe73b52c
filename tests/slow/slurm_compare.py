"""Gives each case of `slurm_cases.txt` to a real Slurm and to Apollo, and compares what it prints and its exit status.

The arguments are a binary, a folder in which Slurm's packages are unpacked, and perhaps some words that the cases to run
must have. Ids, times and the choice between the two nodes are masked. Of errors, only their presence is compared.
"""

import difflib
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hosts import cluster, wait_until
from real_slurm import start_slurm

BINARY, UNPACKED = (Path(path).resolve() for path in sys.argv[1:3])
HERE = Path(__file__).parent
MANUAL = " ".join((HERE / "../../docs/slurm.md").read_text().split())

HELPERS = r"""
state() { squeue -h -t all -j "$1" -o %T | sort -u; }
reaches() { until [ "$(state "$J")" = "$1" ]; do sleep 0.1; done; }
ends() { while state "${1-$J}" | grep -qE 'PENDING|RUNNING|COMPLETING'; do sleep 0.1; done; }
appears() { until [ -e "$1" ]; do sleep 0.1; done; }
accounted() { ends; while sacct -n -j "$J" -o state | grep -qE 'PENDING|RUNNING' || ! sacct -n -j "$J" | grep -q .; do sleep 0.2; done; }
submit() { J=$(sbatch --parsable "$@"); }
held() { submit --hold "$@" --wrap true; }
# Slurm's accounting loses the name of a job that ends before it has heard of it.
booked() { submit --hold "$@"; until sacct -n -j "$J" | grep -q .; do sleep 0.2; done; scontrol release "$J"; accounted; }
running() { submit "$@" --wrap 'touch began; exec sleep 60'; appears began; reaches RUNNING; }
# Runs the last argument as a bash script with the others for options, and prints its output and its state.
job() { printf '#!/bin/bash\n%s\n' "${@: -1}" > script; submit -o out "${@:1:$#-1}" script && ends && cat out && state "$J"; }
# Prints those fields of `scontrol show` that are named.
fields() { tr -s ' \n' '\n' | grep -E "^($(echo "$@" | tr ' ' '|'))=" | sort; }
"""
CLEAN_UP = "scancel --me; while squeue -h | grep -q .; do sleep 0.1; done"
MASKS = [
    (r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", "DATE"),
    (r"(?<![\d:-])(00:00:\d\d|0:\d\d)\b", "SECONDS"),
    (r"(?<!\d)(1\d{3}|1\d{9})(?![\dMK])", "ID"),
    (r"(?<![,\w])n[12]\b(?!,n)", "NODE"),
]


def outcome(case, path):
    variables = os.environ | {"PATH": path}
    with tempfile.TemporaryDirectory() as folder:
        command = ["timeout", "40", "bash", "-c", HELPERS + case]
        with open(f"{folder}/.out", "w+") as out, open(f"{folder}/.err", "w+") as err:
            status = subprocess.call(
                command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )
        subprocess.run(["timeout", "60", "bash", "-c", CLEAN_UP], env=variables, check=True)
        text, errors = (Path(folder, name).read_text().replace(folder, "DIR") for name in (".out", ".err"))
    for pattern, mask in MASKS:
        text = re.sub(pattern, mask, text)
    return [*text.splitlines(), f"(status {status}, {'with' if errors else 'without'} a message)"], errors


def is_right(case, real, own):
    """A case that is meant to differ begins with `# differs:` and the words with which the manual says so."""
    quoted = re.match(r"# differs: (.*)", case)
    assert not quoted or quoted[1] in MANUAL, f"the manual does not say: {quoted[1]}"
    if (real[0] != own[0]) == bool(quoted) and "(status 124" not in real[0][-1] + own[0][-1]:
        return True
    lines = difflib.unified_diff(real[0], own[0], "Slurm", "Apollo", lineterm="", n=1)
    print(f"\n$ {case}", *lines, f"Slurm's message: {real[1]}Apollo's message: {own[1]}", sep="\n", flush=True)
    return False


cases = (HERE / "slurm_cases.txt").read_text().strip().split("\n\n")[1:]
cases = [case for case in cases if len(sys.argv) == 3 or any(word in case for word in sys.argv[3:])]
start_slurm(UNPACKED, ["n1", "n2"], cpus=4)
flags = {"n1": [], "n2": ["--label=features=fast"]}
with cluster(BINARY, flags, 4, lambda name: ["--mem=4000M", "--gpus=0,1", *flags[name]]) as (first, _):
    wait_until("both hosts are up", lambda: len(first.json("hosts")) == 2)
    # Ids then have as many digits as Slurm's, so that columns are padded alike.
    for _ in range(1000):
        first.submit("--", "true")
    first.run("shims", "bin")
    os.environ["APOLLO_HOME"] = str(first.home)
    paths = [os.environ["PATH"], f"{first.work}/bin:{os.environ['PATH']}"]
    with ThreadPoolExecutor() as pool:
        wrong = sum(not is_right(case, *pool.map(outcome, [case, case], paths)) for case in cases)
known = sum(case.startswith("# differs") for case in cases)
print(f"\n{len(cases)} cases, of which {known} are to differ as the manual says. {wrong} went otherwise.")
sys.exit(wrong > 0)
