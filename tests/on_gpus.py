"""The exactness tests on this machine's GPUs, against Keras on its CPU. tools/gpu_check runs them."""

import functools
import importlib.util
import os
import sys

import pytest
import stand_in
from exactness import CASES, JOB_SECONDS, Job, compiled
from processes import launch, run

pytestmark = [pytest.mark.timeout(JOB_SECONDS + 60), pytest.mark.filterwarnings("ignore")]
if count := os.environ.get("STAND_INS"):
    GPUS = stand_in.environment(int(count), nccl=True)
else:
    visible = os.environ["REAL_GPUS"]
    GPUS = {"CUDA_VISIBLE_DEVICES": None if visible == "all" else visible, "NVIDIA_TF32_OVERRIDE": 0}  # TF32 rounds
NAMES = CASES + compiled(CASES)


@functools.cache
def count_gpus():
    program = "import tensorflow as tf; print('GPUs:', len(tf.config.list_physical_devices('GPU')))"
    _, output = run([sys.executable, "-c", program], env=GPUS)
    if "GPUs: 0" in output:
        pytest.exit(f"TensorFlow sees no GPU. Check the driver with nvidia-smi, or pass --stand-in.\n{output}", 2)
    return int(output.rpartition("GPUs: ")[2].split()[0])


@functools.cache
def job_on(backend, names):
    gpus = count_gpus()
    if backend != "single" and gpus == 1:
        pytest.skip("needs two GPUs")
    if backend == "horovod" and not importlib.util.find_spec("horovod"):
        pytest.skip("needs `tfpar install-horovod`")
    replicas = 1 if backend == "single" else gpus
    workers = 1 if backend == "mirrored" else replicas
    return Job(backend, replicas, workers, launch(backend, replicas), list(names), lambda: [GPUS])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", ["single", "mirrored", "multiworker", "horovod"])
def test_case(backend, name, request):
    chosen = (item.callspec.params for item in request.session.items)
    job_on(backend, tuple(each["name"] for each in chosen if each["backend"] == backend)).check(name)
