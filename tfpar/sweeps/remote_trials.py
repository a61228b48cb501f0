"""Gives a trial's workers the Optuna trial, which stays in the sweep's process with the sampler and the storage.

Each worker asks through two named pipes of its own, so it needs no other worker, and no port is opened.
"""

import collections
import contextlib
import functools
import inspect
import os
import tempfile
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import optuna

from tfpar.launching import pickling

_PRUNED = "pruned"
_Call = tuple[tuple[Any, ...], dict[str, Any]]  # a method's arguments and keywords


class Server:
    """Answers one trial's workers. They run the same objective, so each question comes once from each."""

    def __init__(self, trial: optuna.Trial) -> None:
        self._trial, self._targets = trial, {"trial": trial, "study": trial.study}
        self._lock = threading.Lock()
        self._reported = set(trial.study.get_trials(deepcopy=False)[trial.number].intermediate_values)
        self._verdicts: list[bool] = []
        self._verdicts_given: collections.Counter[int] = collections.Counter()
        self.is_pruned = self.stops_study = False

    @contextlib.contextmanager
    def serving(self, workers: int) -> Iterator[str]:
        """Yields the folder of the pipes, for each worker's `Client`."""
        with tempfile.TemporaryDirectory(prefix="tfpar-") as folder, contextlib.ExitStack() as stack:
            for rank in range(workers):
                pipes = _pipes(folder, rank)
                for path in pipes:
                    os.mkfifo(path)
                # These hold the pipes open until the worker comes. Closing them lets the thread see that it has left.
                stand_ins = [os.open(path, os.O_RDWR) for path in pipes]
                ends = _open(pipes[0], os.O_RDONLY), _open(pipes[1], os.O_WRONLY)
                thread = threading.Thread(target=self._serve, args=(rank, *ends), name="tfpar-trial", daemon=True)
                thread.start()
                stack.callback(thread.join, 10)
                for descriptor in stand_ins:
                    stack.callback(os.close, descriptor)
            yield folder

    def _serve(self, rank: int, questions: Connection, answers: Connection) -> None:
        with questions, answers, contextlib.suppress(EOFError, OSError):
            while True:
                question = questions.recv_bytes()
                try:
                    with self._lock:
                        answer: tuple[object, Exception | None] = self._answer(rank, *pickling.unpack(question)), None
                except Exception as error:  # it is the objective's to handle
                    answer = None, error
                answers.send_bytes(pickling.pack(answer).data)

    def _answer(self, rank: int, target: str, name: str, call: _Call | None) -> object:
        if name == _PRUNED:
            self.is_pruned = True
        elif call is None:
            return getattr(self._targets[target], name)
        elif name == "stop":  # Optuna takes it only from the trial's own thread
            self.stops_study = True
        elif name == "should_prune":
            return self._verdict(rank)
        elif name == "report":
            self._report(*call[0], **call[1])
        else:
            return getattr(self._targets[target], name)(*call[0], **call[1])
        return None

    def _report(self, value: float, step: int) -> None:
        if step not in self._reported:
            self._trial.report(value, step)
            self._reported.add(step)

    def _verdict(self, rank: int) -> bool:
        """The same for all workers, although another trial may end between their questions."""
        number = self._verdicts_given[rank]
        if number == len(self._verdicts):
            self._verdicts.append(self._trial.should_prune())
        self._verdicts_given[rank] += 1
        return self._verdicts[number]


class Client:
    def __init__(self, folder: str, rank: int) -> None:
        questions, answers = _pipes(folder, rank)
        self._questions, self._answers = _open(questions, os.O_WRONLY), _open(answers, os.O_RDONLY)
        self._lock = threading.Lock()
        self.trial = _Trial(self)

    def ask(self, target: str, name: str, call: _Call | None = None) -> object:
        with self._lock:
            self._questions.send_bytes(pickling.pack((target, name, call)).data)
            answer, error = pickling.unpack(self._answers.recv_bytes())
        if error:
            raise error
        return answer

    def tell_pruned(self) -> None:
        self.ask("trial", _PRUNED)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A trial cannot leave its process. Pass on the values that it has suggested.")


class _Proxy:
    """Passes on the use of every public member."""

    _target: str

    def __init__(self, client: Client) -> None:
        self._client = client

    def __getattribute__(self, name: str) -> object:
        if name.startswith("_"):
            return object.__getattribute__(self, name)
        if name == "study":
            return _Study(self._client)
        ask = functools.partial(self._client.ask, self._target, name)
        if inspect.isfunction(getattr(type(self), name, None)):
            return lambda *args, **kwargs: ask((args, kwargs))
        return ask()


class _Trial(_Proxy, optuna.Trial):
    _target = "trial"


class _Study(_Proxy, optuna.Study):
    _target = "study"


def _pipes(folder: str, rank: int) -> tuple[str, str]:
    return os.path.join(folder, f"questions-{rank}"), os.path.join(folder, f"answers-{rank}")


def _open(path: str, mode: int) -> Connection:
    return Connection(os.open(path, mode), readable=mode == os.O_RDONLY, writable=mode == os.O_WRONLY)
