"""Chooses a process's devices, before CUDA starts."""

import os
import warnings

import tensorflow as tf

from tfpar import _private
from tfpar.cluster import cores
from tfpar.cluster.placement import Placement
from tfpar.errors import SetupError

CPU = "/device:CPU:0"


def default() -> str:
    """The device on which TensorFlow places a model that was built without a scope."""
    return "/device:GPU:0" if tf.config.get_visible_devices("GPU") else CPU


def require_unstarted_runtime(backend: str) -> None:
    if _private.runtime_has_started():
        raise SetupError(
            f"TensorFlow had started before tfpar could set up the {backend!r} backend. Put `import tfpar` "
            "(or `tfpar.init(backend)`, if you choose it in code) above the first tensor, model or dataset."
        )


def claim_own_gpu(place: Placement) -> None:
    """Hides every GPU but this worker's. Otherwise each process would take memory on all of them."""
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus:
        if place.size > 1:
            cores.stop_preempting()
        return
    # Schedulers and users often show each worker its one GPU; joining checks that no two share it.
    assigned = len(gpus) == 1 and (assigned_gpu() is not None or len(tf.config.list_physical_devices("GPU")) > 1)
    if not assigned and place.local_size > len(gpus):
        raise too_few_gpus(place.local_size, len(gpus))
    if len(gpus) > 1:
        require_unstarted_runtime(str(place.backend))
    if len(gpus) > place.local_size and place.local_rank == 0:
        warnings.warn(
            f"This host has {len(gpus)} GPUs and {place.local_size} worker(s), and a worker uses one. "
            "Start one worker for each GPU.",
            stacklevel=2,
        )
    if not _private.runtime_has_started():
        _use([gpus[0 if assigned else place.local_rank]])


def assigned_gpu() -> str | None:
    """The one GPU that CUDA_VISIBLE_DEVICES shows this process, if it shows just one."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip()
    return listed if listed and "," not in listed else None


def claim_local_devices(count: int | None) -> list[str]:
    """`count` GPUs, or all of them; logical CPUs where there is no GPU."""
    gpus = tf.config.get_visible_devices("GPU")
    if not _private.runtime_has_started():
        if gpus:
            _use(gpus[:count])
        elif count:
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
    for gpu in gpus:
        if not tf.config.get_logical_device_configuration(gpu):  # a memory limit excludes growth
            tf.config.experimental.set_memory_growth(gpu, True)
