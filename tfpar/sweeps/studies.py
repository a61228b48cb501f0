"""Opens a sweep's study, resumes the trials that a killed sweep has left, and shows the best trials."""

import collections
import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.trial import TrialState

from tfpar._tables import table
from tfpar.errors import SetupError
from tfpar.storage import locks

Storage = str | os.PathLike[str] | optuna.storages.BaseStorage | None
ERROR = "error"  # the user attribute that says why a trial failed
_MOST_ROWS = 10
_WORDS = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}
_PATIENCE_SECONDS = 2
_IN_MEMORY = (None, "", ":memory:")


@contextlib.contextmanager
def opened(
    storage: Storage, name: str, direction: str | Sequence[str], sampler: BaseSampler | None, pruner: BasePruner | None
) -> Iterator[optuna.Study]:
    directions: list[Any] = [direction] if isinstance(direction, str) else list(direction)
    if not directions or any(each not in ("minimize", "maximize") for each in directions):
        raise ValueError(f'direction is {direction!r}. Pass "minimize", "maximize", or a list with one for each value.')
    with contextlib.ExitStack() as stack:
        file = None
        if isinstance(storage, str | os.PathLike):
            storage, file = _connect(os.fsdecode(storage), stack)
        elif isinstance(storage, optuna.storages.RDBStorage) and storage.engine.url.database not in _IN_MEMORY:
            file = _hold_file(storage.engine.url, stack)
        study = optuna.create_study(
            storage=storage, sampler=sampler, pruner=pruner, study_name=name, directions=directions, load_if_exists=True
        )
        if (stored := [each.name.lower() for each in study.directions]) != directions:
            raise ValueError(
                f"The storage holds a study that is to {' and '.join(stored)}, and this one is to "
                f"{' and '.join(directions)}. Pass another storage or study_name."
            )
        if any(trial.state != TrialState.WAITING for trial in study.get_trials(deepcopy=False)):
            study.sampler.reseed_rng()  # with its seed it would suggest the same values again
        if file and storage:  # the lock shows that no process is running these; on a server, one may be
            _queue_again(study, storage)
        _ask_in_turn(study, stack)
        yield study


def _ask_in_turn(study: optuna.Study, stack: contextlib.ExitStack) -> None:
    """On SQLite, two of Optuna's threads can both claim one waiting trial."""
    ask, lock = study.ask, threading.Lock()

    def locked(fixed_distributions: dict[str, optuna.distributions.BaseDistribution] | None = None) -> optuna.Trial:
        with lock:
            return ask(fixed_distributions)

    study.ask = locked  # type: ignore[method-assign]
    stack.callback(delattr, study, "ask")


def _hold_file(url: sqlalchemy.URL, stack: contextlib.ExitStack) -> Path | None:
    """The database's file, if it is SQLite's. It is locked against other sweeps."""
    if url.get_backend_name() != "sqlite":
        return None
    file = Path(url.database or "").expanduser().resolve()
    if file.is_dir():
        raise IsADirectoryError("it is a folder")
    try:
        stack.enter_context(locks.holding(file.with_name(f"{file.name}.lock"), _PATIENCE_SECONDS))
    except locks.Taken:
        raise SetupError(f"Another sweep is running on {file}. Wait for it, or pass another storage.") from None
    return file


def _connect(text: str, stack: contextlib.ExitStack) -> tuple[optuna.storages.RDBStorage, Path | None]:
    """The storage, and its file if it is SQLite's."""
    try:
        url = sqlalchemy.make_url(text) if "://" in text else sqlalchemy.URL.create("sqlite", database=text)
        if file := _hold_file(url, stack):
            url = url.set(database=str(file))
        return optuna.storages.RDBStorage(url.render_as_string(hide_password=False)), file
    except (OSError, ImportError, sqlalchemy.exc.SQLAlchemyError) as error:
        raise SetupError(
            f"The sweep's storage cannot be opened ({str(error).splitlines()[0]}). Pass the path of a new file on a "
            "local disk, that of an earlier sweep's, or the URL of a database."
        ) from error


def _queue_again(study: optuna.Study, storage: optuna.storages.BaseStorage) -> None:
    """A trial keeps its number and parameters, and so can resume from its own checkpoints."""
    study_id = storage.get_study_id_from_name(study.study_name)
    for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
        trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
        storage.set_trial_state_values(trial_id, TrialState.WAITING)


def summary(study: optuna.Study) -> str:
    trials = study.get_trials(deepcopy=False)
    counts = collections.Counter(_WORDS.get(trial.state, "not finished") for trial in trials)
    lines = [f"{len(trials)} trial(s): {', '.join(f'{count} {word}' for word, count in counts.items())}."]
    if best := _best(study):
        names = list(dict.fromkeys(name for trial in best for name in trial.params))
        rows = [["trial", "value", *names, "seconds"]]
        for trial in best:
            params = (_cell(trial.params.get(name, "")) for name in names)
            seconds = f"{trial.duration.total_seconds():.0f}" if trial.duration else ""
            rows.append([str(trial.number), ", ".join(map(_cell, trial.values)), *params, seconds])
        lines += table(rows, text_columns=0)
    failed = [trial for trial in trials if trial.state == TrialState.FAIL and ERROR in trial.user_attrs][:_MOST_ROWS]
    lines += [f"Trial {trial.number} failed: {_cell(trial.user_attrs[ERROR])[:200]}" for trial in failed]
    return "\n".join(lines)


def _best(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    """The best trials. With several values, they are those that no other trial beats in all."""
    complete = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    among = study.best_trials if len(study.directions) > 1 else complete
    is_maximum = study.directions[0] == optuna.study.StudyDirection.MAXIMIZE
    return sorted(among, key=lambda trial: trial.values[0], reverse=is_maximum)[:_MOST_ROWS]


def _cell(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else " ".join(str(value).split())
