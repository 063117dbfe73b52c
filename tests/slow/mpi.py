"""Sums across three hosts that share only a network, with MPICH, Open MPI and torchrun, and loses a host under each.

The arguments are a binary, and a folder with the environments `mpich`, `openmpi` and `torch`. This must be the first
process of new user, network, mount and PID namespaces.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from hosts import wait_until

BINARY, ENVIRONMENTS = (Path(path).resolve() for path in sys.argv[1:])
SCRATCH = Path("/run")
PRIVATE = SCRATCH / "private"

WAIT = f"""
import os, pathlib, time
scratch = pathlib.Path("{SCRATCH}")
with open(scratch / "pids", "a") as pids: pids.write(f"{{os.getpid()}}\\n")
while not (scratch / "go").exists(): time.sleep(0.05)
"""
MPI = f"""from mpi4py import MPI
{WAIT}
world = MPI.COMM_WORLD
pathlib.Path(f"sums/{{world.rank}}").write_text(str(world.allreduce(world.rank + 1)))
"""
TORCH = f"""import torch, torch.distributed as peers
peers.init_process_group("gloo")
{WAIT}
total = torch.tensor([peers.get_rank() + 1])
peers.all_reduce(total)
pathlib.Path(f"sums/{{peers.get_rank()}}").write_text(str(total.item()))
peers.destroy_process_group()
"""
CASES = [
    ("mpich", "mpirun python sum.py", MPI),
    ("mpich", "spread -- python sum.py", MPI),
    ("openmpi", "mpirun --allow-run-as-root python sum.py", MPI),
    ("torch", "spread -- torchrun sum.py", TORCH),
]


class Host:
    def __init__(self, number):
        self.name = f"node{number}"
        setup = f"""hostname {self.name}; mount -t tmpfs private {PRIVATE}; cd {PRIVATE}; mkdir work
            printf '127.0.0.1 localhost\\n127.0.1.1 {self.name}\\n' > hosts; mount --bind hosts /etc/hosts
            ip link add eth0 type veth peer name port{number} netns 1
            nsenter -t 1 -n ip link set port{number} master switch up
            ip addr add 10.77.0.{number}/24 dev eth0; ip link set eth0 up; ip link set lo up; echo; exec sleep infinity"""
        self.holder = subprocess.Popen(["unshare", "-nmu", "sh", "-ec", setup], stdout=subprocess.PIPE)
        assert self.holder.stdout.readline()

    def run(self, *words, **options):
        enter = ["nsenter", "-t", str(self.holder.pid), "-n", "-m", "-u", "env", "-C", PRIVATE / "work"]
        return subprocess.check_output([*enter, *words], text=True, timeout=180, **options)

    def json(self, *words):
        return json.loads(self.run(BINARY, "--json", *words))

    def up(self, *flags):
        self.pid = self.json("up", "--detach", "--listen=:7477", "--http=off", "--cpus=1", *flags)["pid"]

    def crash(self):
        """Kills all that runs on the host."""
        own = os.readlink(f"/proc/{self.holder.pid}/ns/net")
        for process in Path("/proc").glob("[0-9]*"):
            if (
                is_alive(process.name)
                and int(process.name) != self.holder.pid
                and os.readlink(process / "ns/net") == own
            ):
                os.kill(int(process.name), 9)


def is_alive(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def pids(count):
    lines = (SCRATCH / "pids").read_text().split()
    return lines if len(lines) == count else None


def check(hosts, environment, line, program):
    first, *others = hosts
    (SCRATCH / "go").unlink(missing_ok=True)
    (SCRATCH / "pids").write_text("")
    first.run("sh", "-c", "rm -rf sums; cat > sum.py", input=program)
    script = f"PATH={ENVIRONMENTS / environment}/bin:$PATH; mkdir -p sums; {line}"
    first.run(
        BINARY, "submit", "--hosts=3", "--on=name!=node1", "--sandbox", "-i", "sum.py", "-o", "sums/", "-c", script
    )
    ranks = wait_until("each rank has started", lambda: pids(3))
    name = first.json("tasks", "last")[0]["attempts"][0]["hosts"][-1]
    lost = next(host for host in others if host.name == name)
    lost.crash()
    wait_until("each rank has started again", lambda: pids(6))
    assert not any(map(is_alive, ranks)), "a rank has outlived its attempt"
    (SCRATCH / "go").touch()
    first.run(BINARY, "wait", "last")
    first.run(BINARY, "get", "last")
    assert first.run("cat", "sums/0", "sums/1", "sums/2") == "666"
    assert [it["outcome"] for it in first.json("tasks", "last")[0]["attempts"]] == ["lost", "succeeded"]
    assert not any(map(is_alive, pids(6)))
    lost.up()
    print(f"{environment}: `{line}` gives the sum on three hosts, after {name} was lost.", flush=True)


assert os.getpid() == 1, "run this through tests/slow/run"
subprocess.run(["mount", "-t", "tmpfs", "scratch", SCRATCH], check=True)
PRIVATE.mkdir()
os.environ.update(PATH=os.environ["PATH"] + ":/usr/sbin:/sbin", APOLLO_HOME=str(PRIVATE / "home"))
subprocess.run("ip link add switch type bridge; ip link set switch up", shell=True, check=True)
cluster = [Host(number) for number in range(1, 6)]
cluster[0].up()
os.environ["APOLLO_TOKEN"] = cluster[0].run(BINARY, "token").strip()
for other in cluster[1:]:
    other.up("--join=10.77.0.1")
wait_until("all hosts are up", lambda: len(cluster[0].json("hosts")) == 5)
for case in CASES:
    check(cluster, *case)
