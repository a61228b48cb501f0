"""The half that needs only JAX: runs an exported case, compares the results, and times the contestants."""

import math
import statistics
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from importlib.util import find_spec

import jax

from replay import archive, cases, comparing
from replay.archive import ONE, STOCK, TWO
from replay.executing import Replay

Repeat = Callable[[int], None]  # takes so many steps, and waits for the device

_UNCOMPILED = "uncompiled Keras"
_MOST_SHOWN = 5
_TURN_SECONDS = 0.25


def describe_device() -> str:
    return f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"


def run(exported: archive.Archive, without: Collection[str], rounds: int) -> bool:
    """Whether all results match, and all contestants work."""
    summaries, contestants, matches = {_UNCOMPILED: [exported.expected]}, {}, True
    for title in (ONE, STOCK) if "two" in without else (TWO, ONE, STOCK):
        replay = Replay(exported, title)
        summaries[title] = replay.train()
        matches &= _compare(exported, summaries, title, _UNCOMPILED)
        if title != TWO:
            contestants[title] = replay.repeat
    for title in sorted(summaries.keys() & {TWO, STOCK}):
        matches &= _compare(exported, summaries, title, ONE)
    if rounds:
        matches &= _enter_peers(contestants, exported.case, without)
        _race(contestants, rounds)
    return matches


def _compare(exported: archive.Archive, summaries: Mapping[str, list[archive.Summary]], title: str, other: str) -> bool:
    found, (wanted,) = [], summaries[other]
    in_float32 = comparing.FLOAT32 if jax.default_backend() == "cpu" else comparing.TF32
    tolerance = comparing.BFLOAT16 if exported.case.is_bfloat16 else in_float32
    for got in summaries[title]:
        if title == STOCK and exported.case.sizes.dropout:
            found += comparing.differences_with_other_masks(exported.variables, got, wanted)
        else:
            found += comparing.differences(exported.variables, got, wanted, tolerance)
    wrong = [each for each in found if not each.is_allowed]
    worst = max(found, key=lambda each: each.error / (each.limit or 1))
    verdict = f"MISMATCH in {len(wrong)} of" if wrong else "matches in all"
    print(f"  {title} against {other}: {verdict} {len(found)} values")
    for each in wrong[:_MOST_SHOWN] or [worst]:
        print(f"    {'' if wrong else 'worst: '}{each.name} is off by {each.error:.2g}, and may be by {each.limit:g}")
    return not wrong


def _enter_peers(contestants: dict[str, Repeat], case: cases.Case, without: Collection[str]) -> bool:
    """Whether none failed. One that does still leaves the others to be timed."""
    all_work = True
    for title, package, make in ("Keras on JAX", "keras", _keras_on_jax), ("torch.compile", "torch", _torch):
        if package in without or not find_spec(package):
            print(f"  {title}: not run, since {package} is {'left out' if package in without else 'not installed'}")
            continue
        try:
            repeat = make(case)
            repeat(1)
            contestants[title] = repeat
        except Exception:
            print(f"  {title}: FAILED\n{traceback.format_exc()}")
            all_work = False
    return all_work


def _keras_on_jax(case: cases.Case) -> Repeat:
    """The step as `fit` compiles it."""
    from replay import keras_models

    model = keras_models.make(case)
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    state = tuple([each.value for each in group] for group in (*groups, model.metrics_variables))
    step, batch = jax.jit(model.train_step, donate_argnums=0), jax.device_put(case.batch(0))

    def repeat(steps: int) -> None:
        nonlocal state
        for _ in range(steps):
            _, state = step(state, batch)
        jax.block_until_ready(state)

    return repeat


def _torch(case: cases.Case) -> Repeat:
    from replay import torch_models

    return torch_models.trainer(case, "cpu" if jax.default_backend() == "cpu" else "cuda")


def _race(contestants: Mapping[str, Repeat], rounds: int) -> None:
    """They take turns in a changing order, so that a drift of the clock or of the load meets all alike."""
    for repeat in contestants.values():
        repeat(3)  # the first steps allocate memory and tune kernels
    steps = math.ceil(_TURN_SECONDS / _seconds(contestants[STOCK], 1))
    titles = list(contestants)
    seconds: dict[str, list[float]] = {title: [] for title in titles}
    for round_ in range(rounds):
        first = round_ % len(titles)
        for title in titles[first:] + titles[:first]:
            seconds[title].append(_seconds(contestants[title], steps))
    medians = {title: statistics.median(each) for title, each in seconds.items()}
    for title, each in seconds.items():
        ratio = "" if title == ONE else f"; tfpar is {medians[title] / medians[ONE]:.2f} times as fast"
        print(
            f"  {title}: {1e3 * medians[title]:.2f} ms a step ({1e3 * min(each):.2f} to {1e3 * max(each):.2f}){ratio}"
        )


def _seconds(repeat: Repeat, steps: int) -> float:
    started = time.perf_counter()
    repeat(steps)
    return (time.perf_counter() - started) / steps
