"""Measures a step's memory, and finds the largest micro-batch that fits."""

import contextlib
import ctypes
import mmap
import resource
import threading
from collections.abc import Callable, Iterator

import psutil
import tensorflow as tf

from tfpar import _buffers
from tfpar.backends import devices
from tfpar.backends.communicator import Communicator
from tfpar.cluster import memory
from tfpar.cluster.launcher import probe
from tfpar.errors import OUT_OF_MEMORY_ADVICE, WorkerError

_HOST_FRACTION = 0.7  # of free memory; the rest is for the input, and for the allocator's gaps
_GPU_FRACTION = 0.9
_SAMPLE_SECONDS = 0.002
_GAP_BYTES = 2 << 20
_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _KEPT_BYTES = -1, -3, 512 << 10


def peak_of_process(devices: list[str]) -> int:
    """The most bytes held so far: on the fullest GPU, or else by the process."""
    if "GPU" in devices[0]:
        return max(tf.config.experimental.get_memory_info(device)["peak"] for device in devices)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def free(device: str) -> float:
    """The bytes that this process has left on a device; infinite on a GPU that nvidia-smi does not describe."""
    if "GPU" not in device:
        return memory.available()
    total = min((gpu["memory"] for gpu in probe.gpus() if gpu["memory"]), default=float("inf"))
    return float(total - tf.config.experimental.get_memory_info(device)["current"])


def added_by(work: Callable[[], object], device: str) -> int:
    """The most bytes that `work` holds on a device, beyond what was in use before."""
    try:
        tf.config.experimental.reset_memory_stats(device)
        before = tf.config.experimental.get_memory_info(device)["current"]
    except ValueError:  # without oneDNN, the CPU's allocator keeps no figures
        return _resident_growth(work)
    work()
    return int(tf.config.experimental.get_memory_info(device)["peak"] - before)


def _resident_growth(work: Callable[[], object]) -> int:
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def sample() -> None:
        nonlocal peak
        while not done.wait(_SAMPLE_SECONDS):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    try:
        work()
    finally:
        done.set()
    return peak - before


def return_unused() -> None:
    """Gives the system back the free memory of oneDNN's allocator, which keeps all that it has ever used.

    Shards and gathered variables seldom fit into each other's gaps, so a process would hold the memory of both. The
    gaps are taken up by tensors, whose pages are then dropped.
    """
    try:
        figures = tf.config.experimental.get_memory_info(devices.CPU)
    except ValueError:  # the plain allocator returns large blocks by itself
        return
    # The network's buffers come from malloc, which would keep the largest that each of its threads has used.
    with contextlib.suppress(AttributeError):  # only glibc has these
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        _LIBC.malloc_trim(0)
    count = (figures["peak"] - figures["current"]) // _GAP_BYTES
    for _, array in [_buffers.unwritten_tensor([_GAP_BYTES], tf.uint8) for _ in range(count)]:
        first_page = array.ctypes.data + -array.ctypes.data % mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(first_page), _GAP_BYTES - mmap.PAGESIZE, mmap.MADV_DONTNEED)


@contextlib.contextmanager
def naming_remedies() -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        message = f"{error.message}\n{OUT_OF_MEMORY_ADVICE}"
        raise type(error)(error.node_def, error.op, message).with_traceback(error.__traceback__) from None


def largest_micro_batch(job: Communicator, rows: int, limit: int, trial: Callable[[int], object]) -> int:
    """The most of `rows`, up to `limit`, that all workers can hold. `trial(size)` runs one micro-batch of that size.

    No size is tried unless the last one's memory, in proportion, says that it fits: a host's kernel kills a
    process that takes too much, and a GPU waits ten seconds before it raises.
    """
    device = job.backend.devices[0]
    fraction = _GPU_FRACTION if "GPU" in device else _HOST_FRACTION / job.backend.place.local_size
    budget = fraction * free(device)
    sizes = sorted({-(-rows // count) for count in range(1, rows + 1)})
    good, bad, size, allowed = 0, rows + 1, 1, 1.0
    while size > good:
        try:
            with job.together("a trial of memory", runs_steps=True):
                used = added_by(lambda: trial(size), device)  # noqa: B023 - it is called at once
            good, allowed = size, min(job.exchange("the memory", size * budget / max(used, 1)))
        except (tf.errors.ResourceExhaustedError, WorkerError) as error:
            if job.broken or job.has_ended(error) or not good:
                raise
            bad = size
        untried = [each for each in sizes if good < each < bad and each <= min(allowed, limit)]
        if bad <= rows:
            size = untried[len(untried) // 2] if untried else good
        else:
            size = max([each for each in untried if each <= 4 * good], default=good)
    return good
