"""The program that each worker of a launched function runs. Its arguments are the folders of all ranks."""

import numbers
import os
import pickle
import sys
from pathlib import Path

from tfpar.cluster.environments import detection
from tfpar.cluster.launcher import worker
from tfpar.launching import calls, pickling
from tfpar.launching.calls import Call, Outcome


def main() -> None:
    rank = detection.detect(os.environ).rank
    folder, known = Path(sys.argv[1 + rank]), []
    os.environ[calls.FOLDER] = str(folder)
    del sys.argv[1:]
    try:
        call = _receive(folder)
        known = call.known
        _send(folder, rank, _run(call, rank))
    except BaseException as error:
        _send(folder, rank, Outcome(pickling.pack(error, known).data, worker.traceback_of(error, __file__)))
        raise


def _receive(folder: Path) -> Call:
    os.environ[calls.IMPORTING] = "1"
    call: Call = pickling.unpack((folder / calls.CALL_FILE).read_bytes())
    del os.environ[calls.IMPORTING]
    sys.argv[1:] = call.command_line
    if call.settings:
        call.settings.install()
    pickle.loads((folder / calls.GENERATORS_FILE).read_bytes()).install()
    return call


def _run(call: Call, rank: int) -> Outcome:
    steps_before = [_steps(model) for model in call.models]
    result = call.function(*call.arguments)
    sharding = sys.modules.get("tfpar.runtime.variables.sharding")
    if rank and not (sharding and sharding.any_stays_sharded()):  # packing a sharded model gathers it, which needs all
        return Outcome(b"")
    packed = pickling.pack(result, call.known)
    # What `fit` returns holds the model too, but whoever returns only that expects it to be trained in place.
    returned = [] if packed.models and _is_only_a_record(result) else packed.models
    dropped = [
        model.name
        for model, before in zip(call.models, steps_before, strict=True)
        if _steps(model) != before and all(model is not each for each in returned)
    ]
    return Outcome(b"" if rank else packed.data, None, [*map(calls.kind_of, packed.left_behind)], dropped)


def _is_only_a_record(result: object) -> bool:
    """Whether it has nothing but Histories, numbers and text."""
    if isinstance(result, dict | list | tuple):
        return all(map(_is_only_a_record, result.values() if isinstance(result, dict) else result))
    history, array = sys.modules["keras"].callbacks.History, sys.modules["numpy"].ndarray
    return isinstance(result, history | array | numbers.Number | str | None)


def _steps(model: object) -> int:
    return int(getattr(getattr(model, "optimizer", None), "iterations", 0))


def _send(folder: Path, rank: int, outcome: Outcome) -> None:
    draft = folder / f"draft-{rank}"  # the worker may be ended at any time once another has failed
    draft.write_bytes(pickle.dumps(outcome))
    draft.replace(folder / calls.outcome_file(rank))


if __name__ == "__main__":
    main()
