"""Opens a sweep's study, and takes up what a killed sweep has left."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from optuna.trial import TrialState

from tfpar.errors import SetupError
from tfpar.storage import locks

_PATIENCE_SECONDS = 2
_IN_MEMORY = (None, "", ":memory:")


@contextlib.contextmanager
def opened(
    storage: Any, name: str, direction: str | Sequence[str], sampler: Any, pruner: Any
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
        if file:  # the lock shows that no process is running these; on a server, one may be
            _queue_again(study, storage)
        stack.enter_context(_asking_in_turn(study))
        yield study


def count_finished(study: optuna.Study) -> int:
    return sum(trial.state.is_finished() for trial in study.get_trials(deepcopy=False))


@contextlib.contextmanager
def _asking_in_turn(study: optuna.Study) -> Iterator[None]:
    """On SQLite, two of Optuna's threads can both claim one waiting trial."""
    ask, lock = study.ask, threading.Lock()

    def ask_in_turn(
        fixed_distributions: dict[str, optuna.distributions.BaseDistribution] | None = None,
    ) -> optuna.Trial:
        with lock:
            return ask(fixed_distributions)

    study.ask = ask_in_turn  # type: ignore[method-assign]
    try:
        yield
    finally:
        del study.ask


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
    """With its file, if it is SQLite's."""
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
