"""A real Slurm with accounting, whose nodes are all on this machine.

The caller must be the first process of new network, mount, UTS and PID namespaces, so that Slurm touches nothing of the
machine and ends with it.
"""

import os
import socket
import subprocess
from pathlib import Path

from hosts import wait_until

CONFIGURATION = """
ClusterName=apollo
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool-%n
SlurmdPidFile=/run/slurm/%n.pid
SlurmctldLogFile=/run/slurm/controller.log
SlurmdLogFile=/run/slurm/%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=10
EnforcePartLimits=ALL
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,requeue_delay=0
DependencyParameters=kill_invalid_depend
AuthInfo=cred_expire=5
AccountingStorageType=accounting_storage/slurmdbd
MinJobAge=3600
FirstJobId=1001
"""

ACCOUNTING = """
DbdHost=localhost
SlurmUser=root
LogFile=/run/slurm/accounting.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
"""


def shell(script):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


def succeeds(script):
    return subprocess.run(script, shell=True, check=False, capture_output=True).returncode == 0


def start_slurm(unpacked, nodes, cpus, time_limit="INFINITE"):
    """`unpacked` has Slurm's and MariaDB's packages. Each node has two made-up GPUs, and the last the feature `fast`."""
    assert os.getpid() == 1, "run this through tests/slow/run"
    socket.sethostname("node")
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    os.environ["SLURM_CONF"] = "/run/slurm/slurm.conf"
    # Slurm resolves no address on a machine that has only loopback, so this one gets another that leads nowhere.
    shell(f"""ip link set lo up; ip link add nowhere type bridge; ip addr add 192.0.2.1/24 dev nowhere; ip link set nowhere up
        mount -t overlay overlay -o 'lowerdir={unpacked}/usr:/usr' /usr
        for dir in /run /sys/fs/cgroup; do mount -t tmpfs -o mode=755 none $dir; done
        mkdir /run/slurm /run/munge; echo 127.0.0.1 localhost node > /run/hosts; mount --bind /run/hosts /etc/hosts
        mknod /run/gpu0 c 1 3; mknod /run/gpu1 c 1 5""")
    lines = [
        f"NodeName={name} NodeHostname=node NodeAddr=127.0.0.1 Port={port} CPUs={cpus} RealMemory=4000 Gres=gpu:2"
        for port, name in enumerate(nodes, 7001)
    ]
    lines[-1] += " Features=fast"
    lines.append(f"PartitionName=apollo Nodes=ALL Default=YES MaxTime={time_limit}\n")
    files = {
        "slurm": CONFIGURATION + "\n".join(lines),
        "slurmdbd": ACCOUNTING,
        "cgroup": "CgroupPlugin=cgroup/v1\n",
        "gres": "Name=gpu File=/run/gpu[0-1]\n",
    }
    for name, text in files.items():
        Path(f"/run/slurm/{name}.conf").write_text(text)
    shell("""chmod 600 /run/slurm/slurmdbd.conf; cd /run/munge; mungekey --keyfile=key
        munged --force --key-file=$PWD/key --log-file=$PWD/log --seed-file=$PWD/seed
        mkdir /run/db; mariadbd --no-defaults --user=root --datadir=/run/db --socket=/run/db/socket \
            --bind-address=127.0.0.1 --skip-grant-tables > /run/slurm/database.log 2>&1 &""")
    wait_until("the database is up", Path("/run/db/socket").exists)
    shell("slurmdbd")
    wait_until("accounting is up", lambda: succeeds("sacctmgr list cluster"))
    shell("slurmctld; " + "; ".join(f"slurmd -N {name}" for name in nodes))
    wait_until("Slurm's nodes are idle", lambda: shell("sinfo --noheader --format=%T || true").strip() == "idle")
