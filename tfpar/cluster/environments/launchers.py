"""The launchers that give each process a rank and a size, and no list of addresses."""

import dataclasses
import json
from collections.abc import Mapping

from tfpar.cluster.environments.worker_info import WorkerInfo, address_of, on_hosts, read_count, read_port
from tfpar.errors import SetupError

_MASTER_PORT = 29500  # torchrun's default
_SAGEMAKER_PORT = 8890  # as in the TF_CONFIG that SageMaker writes when it is asked to


@dataclasses.dataclass(frozen=True)
class Launcher:
    """The names of a launcher's variables. `neighbours` are the local rank and size; without them, joining tells."""

    name: str
    backend: str
    rank: str
    size: str
    neighbours: tuple[str, ...] = ()
    prefix: str = ""  # of MASTER_ADDR and MASTER_PORT

    def read(self, environment: Mapping[str, str]) -> WorkerInfo | None:
        names = self.rank, self.size, *self.neighbours
        if not all(environment.get(name) for name in names):
            return None
        rank, size, *local = (read_count(environment, name) for name in names)
        if rank >= size:
            raise SetupError(f"{self.rank} is {rank} and {self.size} is {size}. Ranks count from 0 and stay below it.")
        host, port = environment.get(f"{self.prefix}MASTER_ADDR"), f"{self.prefix}MASTER_PORT"
        rendezvous = None
        if host:  # torchrun listens on MASTER_PORT itself
            taken = read_count(environment, port) if environment.get(port) else _MASTER_PORT
            rendezvous = address_of(host, read_port(environment, taken + 1))
        local_rank, local_size = local or (0, 1)
        found = WorkerInfo(self.backend, self.name, rank, size, local_rank, local_size)
        return dataclasses.replace(found, rendezvous=rendezvous, knows_neighbours=bool(local))


def _mpi(name: str, prefix: str) -> Launcher:
    return Launcher(name, "horovod", f"{prefix}RANK", f"{prefix}SIZE", (f"{prefix}LOCAL_RANK", f"{prefix}LOCAL_SIZE"))


OF_HOROVOD = (
    _mpi("horovodrun", "HOROVOD_"),
    _mpi("mpirun", "OMPI_COMM_WORLD_"),
    Launcher("mpiexec", "horovod", "PMI_RANK", "PMI_SIZE", ("MPI_LOCALRANKID", "MPI_LOCALNRANKS")),
    _mpi("mpiexec", "MV2_COMM_WORLD_"),
)
# A pod may have the variables of several, so the first that fits counts.
OF_TORCH = (
    Launcher("torchrun", "multiworker", "RANK", "WORLD_SIZE", ("LOCAL_RANK", "LOCAL_WORLD_SIZE")),
    Launcher("Kubeflow Trainer", "multiworker", "PET_NODE_RANK", "PET_NNODES", prefix="PET_"),
    Launcher("RANK and WORLD_SIZE", "multiworker", "RANK", "WORLD_SIZE"),
    Launcher("Kubernetes", "multiworker", "JOB_COMPLETION_INDEX", "WORLD_SIZE"),
)
PMI = Launcher("PMI", "horovod", "PMI_RANK", "PMI_SIZE")

# A variable whose value is above the one here shows that the process has peers, whether or not tfpar can join them.
SIGNS_OF_PEERS = {launcher.size: 1 for launcher in (*OF_HOROVOD, *OF_TORCH)}
SIGNS_OF_PEERS |= {"AWS_BATCH_JOB_NUM_NODES": 1, "FLUX_JOB_SIZE": 1, "JAX_NUM_PROCESSES": 1, "JSM_NAMESPACE_SIZE": 1}
SIGNS_OF_PEERS |= {"PALS_RANKID": 0, "PMI_ID": 0, "PMI_RANK": 0, "PMIX_RANK": 0}


def first_of(launchers: tuple[Launcher, ...], environment: Mapping[str, str]) -> WorkerInfo | None:
    return next(filter(None, (launcher.read(environment) for launcher in launchers)), None)


def sign_of_peers(environment: Mapping[str, str]) -> str | None:
    for name, most in SIGNS_OF_PEERS.items():
        if (text := environment.get(name, "").strip()).isdecimal() and int(text) > most:
            return f"{name}={text}"
    return None


def from_sagemaker(environment: Mapping[str, str]) -> WorkerInfo | None:
    """Without a `distribution`, SageMaker starts the script on each machine and sets no TF_CONFIG."""
    if not environment.get("SM_HOSTS"):
        return None
    try:
        hosts = json.loads(environment["SM_HOSTS"])
        if len(hosts) == 1:
            return None
        addresses = [address_of(host, read_port(environment, _SAGEMAKER_PORT)) for host in hosts]
        return on_hosts("SageMaker", addresses, hosts.index(environment["SM_CURRENT_HOST"]))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise SetupError(f"SM_HOSTS must be a JSON list of names that has SM_CURRENT_HOST in it ({error}).") from None
