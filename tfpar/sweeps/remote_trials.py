"""Gives a trial's workers the Optuna trial, which stays in the sweep's process with the sampler and the storage.

Each worker asks by itself, so it needs no other worker.
"""

import collections
import functools
import inspect
import threading
from typing import Any, NoReturn

import optuna

from tfpar.launching import pickling, questions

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

    def answer(self, rank: int, question: bytes) -> bytes:
        try:
            with self._lock:
                answer: tuple[object, Exception | None] = self._answer(rank, *pickling.unpack(question)), None
        except Exception as error:  # it is the objective's to handle
            answer = None, error
        return pickling.pack(answer).data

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
        self._ask, self.trial = questions.asking(folder, rank), _Trial(self)

    def ask(self, target: str, name: str, call: _Call | None = None) -> object:
        answer, error = pickling.unpack(self._ask(pickling.pack((target, name, call)).data))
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
