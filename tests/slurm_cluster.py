"""Slurm from Debian's packages, on the two hosts of namespaces.py. Each claims 32 cores and 4 GPUs."""

import os
import subprocess

from namespaces import ADDRESSES, shell
from processes import wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "srun")


class Slurm:
    """`variables` lead its commands to it. Its daemons end with the hosts."""

    def __init__(self, cluster, stack):
        self._cluster, folder = cluster, cluster.folder / "slurm"
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        (folder / "state").mkdir(parents=True)
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        for number in range(4):
            os.mknod(folder / f"gpu{number}", 0o20666, os.makedev(1, 3))  # a device file like /dev/null
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # none is used, but slurmd would look for one
        settings = [
            "ClusterName=test SlurmctldHost=a SlurmUser=root MpiDefault=none MailProg=/bin/true",
            f"AuthInfo=socket={folder}/munge.socket,cred_expire=5",  # a requeued job waits that long
            f"StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool-%n",
            f"SlurmctldPidFile={folder}/controller.pid SlurmdPidFile={folder}/%n.pid",
            f"SlurmctldLogFile={folder}/controller.log SlurmdLogFile={folder}/%n.log",
            "ProctrackType=proctrack/linuxproc TaskPlugin=task/none SlurmdParameters=config_overrides",
            "SelectType=select/cons_tres SelectTypeParameters=CR_CPU GresTypes=gpu ReturnToService=2",
            "SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1",
        ]
        lines = [*" ".join(settings).split(), f"NodeName={','.join(ADDRESSES)} CPUs=32 Gres=gpu:4"]
        (folder / "slurm.conf").write_text("\n".join([*lines, "PartitionName=all Nodes=ALL Default=YES\n"]))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        self._start(stack, "a", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        assert wait_until((folder / "munge.socket").exists, 10)
        self._start(stack, "a", "slurmctld", "-D")
        for name in ADDRESSES:
            self._start(stack, name, "slurmd", "-D")
        assert wait_until(self._is_idle, 30), [log.read_text()[-500:] for log in folder.glob("*.log")]
        stack.callback(self._cancel_all)

    def command(self, *words):
        return [*self._cluster.on("a"), "env", *(f"{name}={value}" for name, value in self.variables.items()), *words]

    def ask(self, *words):
        return shell(*self.command(*words)).strip()

    def _is_idle(self):
        found = subprocess.run(self.command("sinfo", "-h", "-o", "%t %D"), capture_output=True, text=True, timeout=30)
        return found.stdout.strip() == f"idle {len(ADDRESSES)}"

    def _cancel_all(self):
        self.ask("scancel", "--user=root")
        wait_until(lambda: not self.ask("squeue", "-h"), 40)

    def _start(self, stack, host, *words):
        path = {"PATH": os.environ["PATH"] + ":/usr/sbin"}
        daemon = subprocess.Popen(
            [*self._cluster.on(host), *words],
            env=os.environ | self.variables | path,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        stack.callback(daemon.wait)
        stack.callback(daemon.kill)
