"""`sweep`: runs each trial of an Optuna study as a job of its own."""

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import optuna

from tfpar.cluster.environments import detection
from tfpar.cluster.launcher import output, slots
from tfpar.errors import Interrupted, WorkerError
from tfpar.launching import calls, sites
from tfpar.launching.calling import FunctionJob, require_count, stoppable
from tfpar.launching.calls import Generators
from tfpar.sweeps import failures, remote_trials, studies
from tfpar.sweeps.failures import Failures


def sweep(
    objective: Callable[[optuna.Trial], object],
    trials: int,
    n: int | None = None,
    workers_per_trial: int = 1,
    *,
    direction: str | Sequence[str] = "minimize",
    storage: str | os.PathLike[str] | optuna.storages.BaseStorage | None = None,
    study_name: str = "sweep",
    sampler: optuna.samplers.BaseSampler | None = None,
    pruner: optuna.pruners.BasePruner | None = None,
    backend: str | None = None,
    ray: bool | Mapping[str, float] = False,
) -> optuna.Study:
    """Runs `objective(trial)` for each trial of an Optuna study, and prints the best trials.

    Each trial is a new job, as under `tfpar.launch`, on cores and GPUs of its own. One that fails is recorded, with the
    cause in `user_attrs["error"]`, and the others go on.

    Args:
        objective: Takes an Optuna trial, and returns its value. In a trial of several workers, each calls it.
        trials: The number of trials that the study is to have, counting those already finished in `storage`.
        n: The number of trials that run at once. By default, each worker gets one GPU or, without GPUs, one core.
        workers_per_trial: The replicas of each trial's job.
        direction: "minimize" or "maximize"; a list of them if the objective returns several values.
        storage: The path of a file, from which a killed sweep resumes. Or an Optuna storage or its URL.
            By default the study is kept in memory.
        study_name: The study's name, which tells the studies in one storage apart.
        sampler: An Optuna sampler; by default TPE.
        pruner: An Optuna pruner; by default the median rule. `tfpar.PruningCallback` reports to it.
        backend: The backend of each trial's job: "single", "mirrored", "multiworker" or "horovod".
        ray: Takes the workers from a Ray cluster, as in `tfpar.launch`. By default `n` then fills what is free there.

    Returns:
        The study, with all its trials.

    Raises:
        tfpar.WorkerError: The first three trials, or the first `n` if that is more, all failed with the same error.
        tfpar.SetupError: The storage cannot be opened, or another sweep is using it.
    """
    trials, replicas = require_count("trials", trials), require_count("workers_per_trial", workers_per_trial)
    n = None if n is None else require_count("n", n)
    if not callable(objective):
        raise TypeError(f"The objective is a {type(objective).__name__}. Pass a function that takes a trial.")
    job = FunctionJob(functools.partial(_in_worker, objective), (), replicas, backend, ray=ray)
    n = n or (max(1, job.on_ray.free_workers() // replicas) if job.on_ray else slots.most_jobs(replicas))
    here = [] if job.on_ray else slots.partition(n, replicas, job.launch.processes)
    with contextlib.ExitStack() as stack:
        study = stack.enter_context(studies.opened(storage, study_name, direction, sampler, pruner))
        signals = stack.enter_context(stoppable())
        remaining = max(0, trials - sum(each.state.is_finished() for each in study.get_trials(deepcopy=False)))
        places: Sequence[sites.Site] = [*map(sites.ThisMachine, here)]
        if job.on_ray:
            places = stack.enter_context(job.on_ray.reserved(job.launch, min(n, remaining), signals))
        failed = Failures(remaining, n)
        try:
            with failures.without_optunas_reports():
                study.optimize(_Trials(job, places, signals, failed), remaining, n_jobs=n, catch=(Exception,))
        finally:
            output.flush(2)
            if not failed.are_all_alike:
                print(studies.summary(study), flush=True)
    if failed.are_all_alike:
        raise failed.as_error()
    return study


class _Trials:
    """Optuna's objective, which it calls on as many threads as there are sites."""

    def __init__(self, job: FunctionJob, places: Sequence[sites.Site], signals: list[int], failed: Failures) -> None:
        self._job, self._signals, self._failed, self._lock = job, signals, failed, threading.Lock()
        self._free: queue.SimpleQueue[sites.Site] = queue.SimpleQueue()
        for site in places:
            self._free.put(site)

    def __call__(self, trial: optuna.Trial) -> list[float]:
        self._failed.began(trial.number)
        server, site = remote_trials.Server(trial), self._free.get()
        with self._lock:
            generators = Generators.take()
        try:
            outcome = self._job.run(site, self._signals, generators, {}, f"trial {trial.number}", server.answer)
            value = self._job.read(outcome)
        except BaseException as error:
            if self._signals:  # Optuna passes a SystemExit on, and leaves the trial unfinished
                raise Interrupted(128 + self._signals[0]) from None
            if not server.is_pruned:  # if one worker was pruned, the others fail only because it has left
                trial.set_user_attr(studies.ERROR, failures.describe(error))
                self._failed.failed(trial.number, error)
                if isinstance(error, Exception):
                    raise
                raise WorkerError(f"The trial ended with {error!r}.") from error
        finally:
            self._free.put(site)
            if server.stops_study or self._failed.are_all_alike:
                trial.study.stop()
        self._failed.succeeded()
        if server.is_pruned:
            raise optuna.TrialPruned
        return value


def _in_worker(objective: Callable[[optuna.Trial], object]) -> list[float] | None:
    with contextlib.suppress(OSError):  # when memory runs out, the kernel is to end a trial and not the sweep
        Path("/proc/self/oom_score_adj").write_text("1000")
    rank = detection.detect(os.environ).rank
    client = remote_trials.Client(os.environ[calls.FOLDER], rank)
    try:
        value = objective(client.trial)
    except optuna.TrialPruned:
        client.tell_pruned()
        return None
    return None if rank else _as_numbers(value, len(client.trial.study.directions))


def _as_numbers(value: object, count: int) -> list[float]:
    with contextlib.suppress(TypeError, ValueError):
        numbers = np.asarray(value, float).reshape(count)
        if not np.isnan(numbers).any():
            return numbers.tolist()
        if value is not None:  # which NumPy reads as NaN
            raise FloatingPointError(f"The objective returned {value!r:.80}.")
    wanted = "a number, such as its last val_loss" if count == 1 else f"{count} numbers"
    raise ValueError(f"The objective returned {value!r:.80}. It must return {wanted}.")
