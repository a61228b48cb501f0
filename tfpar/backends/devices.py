"""Chooses a process's devices, before CUDA starts."""

import os
import warnings

import tensorflow as tf

from tfpar import _porting, _private
from tfpar.cluster import cores
from tfpar.cluster.environments import slurm
from tfpar.cluster.environments.worker_info import WorkerInfo
from tfpar.errors import SetupError

CPU = "/device:CPU:0"


def default() -> str:
    """The device on which TensorFlow places a model that was built without a scope."""
    return "/device:GPU:0" if tf.config.get_visible_devices("GPU") else CPU


def have_nccl() -> bool:
    """NCCL needs CUDA, and refuses two members on one GPU, as virtual GPUs are."""
    gpus = tf.config.get_visible_devices("GPU")
    on_cuda = bool(gpus) and all("compute_capability" in tf.config.experimental.get_device_details(g) for g in gpus)
    return on_cuda and all(len(tf.config.get_logical_device_configuration(gpu) or ()) < 2 for gpu in gpus)


def require_unstarted_runtime(backend: str) -> None:
    if _private.runtime_has_started():
        raise SetupError(
            f"TensorFlow had started before tfpar could set up the {backend!r} backend. Put `import tfpar` "
            "(or `tfpar.init(backend)`, if you choose it in code) above the first tensor, model or dataset."
            + _porting.advice()
        )


def claim_own_gpus(place: WorkerInfo, count: int | None) -> list[str]:
    """Takes `count` GPUs, or its portion of the host's, and hides the others, on which it would take memory too."""
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus:
        if place.size > 1:
            cores.stop_preempting()
        return [CPU]
    workers = 1 if _are_own(gpus) else place.local_size
    count = count or max(1, len(gpus) // workers)
    if workers * count > len(gpus):
        raise too_few_gpus(workers * count, len(gpus))
    if len(gpus) > count:
        require_unstarted_runtime(str(place.backend))
    if len(gpus) > workers * count and place.local_rank == 0:
        warnings.warn(
            f"This host has {len(gpus)} GPUs, and its {place.local_size} worker(s) use {count} each. "
            "Start one worker for each GPU.",
            stacklevel=2,
        )
    if workers < place.local_size and slurm.gpus_bound_to_task(os.environ):
        _without_peer_to_peer(place)
    if not _private.runtime_has_started():
        _use(gpus[place.local_rank % workers * count :][:count])
    return [f"/device:GPU:{index}" for index in range(count)]


def _are_own(gpus: list[tf.config.PhysicalDevice]) -> bool:
    """Whether a scheduler or the user shows this worker only its own GPUs. `init` checks that no two share one."""
    is_chosen = assigned_gpu() is not None or len(tf.config.list_physical_devices("GPU")) > 1
    return (len(gpus) == 1 and is_chosen) or slurm.gpus_bound_to_task(os.environ) == len(gpus)


def _without_peer_to_peer(place: WorkerInfo) -> None:
    """NCCL is reported to fail on a neighbour's GPU that Slurm hides from it (NVIDIA/nccl issues 1066 and 1948)."""
    if "NCCL_P2P_DISABLE" not in os.environ and place.rank == 0:
        warnings.warn(
            "--gpus-per-task hides the GPUs of a node from each other, so they will talk through the host's memory "
            "(NCCL_P2P_DISABLE=1). Use --gpus-per-node for their direct links.",
            stacklevel=2,
        )
    os.environ.setdefault("NCCL_P2P_DISABLE", "1")


def assigned_gpu() -> str | None:
    """The one GPU that CUDA_VISIBLE_DEVICES shows this process, if it shows just one."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip()
    return listed if listed and "," not in listed else None


def keep_first_gpus(count: int | None) -> None:
    """Hides the others, if that is still possible. It does not start TensorFlow's runtime."""
    if (gpus := tf.config.get_visible_devices("GPU")) and not _private.runtime_has_started():
        _use(gpus[:count])


def claim_local_devices(count: int | None) -> list[str]:
    """`count` GPUs, or all of them; logical CPUs where there is no GPU."""
    keep_first_gpus(count)
    gpus = tf.config.get_visible_devices("GPU")
    if count and not gpus and not _private.runtime_has_started():
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
    found = [device.name for device in tf.config.list_logical_devices("GPU" if gpus else "CPU")]
    if count and len(found) < count:
        if gpus:
            raise too_few_gpus(count, len(found))
        require_unstarted_runtime("mirrored")
    return found[:count]


def too_few_gpus(replicas: int, gpus: int) -> SetupError:
    return SetupError(
        f"{replicas} workers or replicas were started on a host with {gpus} GPU(s), and each needs its own. "
        f"Start at most {gpus} here, or set CUDA_VISIBLE_DEVICES= (empty) to train on the CPU."
    )


def _use(gpus: list[tf.config.PhysicalDevice]) -> None:
    tf.config.set_visible_devices(gpus, "GPU")
    # Hidden ones too. Scripts set it on all GPUs after their imports, which raises unless it changes nothing.
    for gpu in tf.config.list_physical_devices("GPU"):
        if not tf.config.get_logical_device_configuration(gpu):  # a memory limit excludes growth
            tf.config.experimental.set_memory_growth(gpu, True)
