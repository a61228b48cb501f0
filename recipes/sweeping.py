"""`--sweep`: trains a recipe once for each trial of its flags, and names the best by validation accuracy."""

import dataclasses
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optuna
from absl import flags
from absl.testing import flagsaver
from tfpar.recipes import command, datasets, locations, results
from tfpar.recipes.settings import Settings, read_json

import tfpar

flags.DEFINE_multi_string("sweep", [], "A flag to vary: name=a,b,c or name=low:high or name=low:high:log.")
flags.DEFINE_integer("trials", 10, "With --sweep, how many runs to make.", lower_bound=1)
flags.DEFINE_integer("trials_at_once", None, "Default: one worker for each GPU, or each core.", lower_bound=1)
flags.DEFINE_integer("workers_per_trial", 1, "The replicas of each trial.", lower_bound=1)

_NAMES = [field.name for field in dataclasses.fields(Settings)]
_SOURCE = ("dataset", "pretrained", "validation_fraction", "seed")  # what decides the splits and the weights
Suggest = Callable[[optuna.Trial], Any]


def run(main: Callable[[], None], recipe: str) -> None:
    """`command.run`, for a recipe that can be swept."""
    command.run(lambda: _sweep(main, recipe) if flags.FLAGS.sweep else main())


def read_range(text: str) -> tuple[str, Suggest]:
    name, _, values = (part.strip() for part in text.partition("="))
    if name not in _NAMES or not values:
        raise ValueError(
            f"--sweep={text} must be a flag's name, `=` and its values. The flags are {', '.join(_NAMES)}."
        )
    parser = flags.FLAGS[name].parser
    try:
        if ":" not in values or parser.flag_type() not in ("int", "float"):
            choices = list(dict.fromkeys(parser.parse(each.strip()) for each in values.split(",")))
            return name, lambda trial: trial.suggest_categorical(name, choices)
        first, last, *scale = (part.strip() for part in values.split(":"))
        low, high, log = parser.parse(first), parser.parse(last), bool(scale)
        if scale not in ([], ["log"]) or not low <= high < float("inf") or (log and low <= 0):
            raise ValueError("write low:high, or low:high:log with a low above 0")
    except ValueError as error:
        raise ValueError(f"--sweep={text} cannot be read: {error}.") from None
    method = f"suggest_{parser.flag_type()}"
    return name, lambda trial: getattr(trial, method)(name, low, high, log=log)


def _sweep(main: Callable[[], None], recipe: str) -> None:
    given, ranges = flags.FLAGS, dict(map(read_range, flags.FLAGS.sweep))
    if tfpar.init().num_workers > 1:
        raise ValueError("A sweep starts its own workers. Run it with `python`, and pass --workers_per_trial.")
    if twice := [name for name in ranges if given[name].present]:
        raise ValueError(f"--{twice[0]} is both set and swept. Leave out one of the two.")
    fixed = [given[name].serialize() for name in _NAMES if given[name].present]
    identity = "\n".join([f"# {recipe}", *fixed, *sorted(f"--sweep={each}" for each in given.sweep), ""])
    folder = _claim(given.output_dir or f"runs/sweep-{hashlib.sha256(identity.encode()).hexdigest()[:6]}", identity)
    _require_same_contents(folder)
    arguments = [sys.argv[0], *fixed, *filter(None, [given["checkpoint_every"].serialize()])]
    study = tfpar.sweep(
        functools.partial(_trial, main, arguments, ranges, folder),
        given.trials,
        given.trials_at_once,
        given.workers_per_trial,
        direction="maximize",
        storage=folder / "sweep.db",
    )
    if not study.get_trials(states=[optuna.trial.TrialState.COMPLETE]):
        raise ValueError(f"No trial was completed; the causes are above. Remove {folder} to run them again.")
    print(f"The best run, by validation accuracy, is in {folder / f'trial-{study.best_trial.number}'}")


def _claim(output_dir: str, identity: str) -> Path:
    if locations.is_url(output_dir):
        raise ValueError("A sweep keeps its trials in a database file. Pass an --output_dir on a disk.")
    file = locations.as_path(output_dir) / "sweep.txt"
    if not locations.has_contents(file):
        locations.write(file, identity.encode())
    elif file.read_text(encoding="utf-8-sig") != identity:
        raise ValueError(f"{file.parent} holds the sweep of {file}, and is left as it is. Pass another --output_dir.")
    return file.parent


def _require_same_contents(folder: Path) -> None:
    """A finished trial is not run again, so it would not notice by itself."""
    runs = filter(None, (read_json(each / "run.json") for each in folder.glob("trial-*") if each.is_dir()))
    by_source = {tuple(run[name] for name in _SOURCE): run for run in runs if "contents" in run}
    for values, run in by_source.items():
        with flagsaver.flagsaver(**dict(zip(_SOURCE, values, strict=True))):
            problem = results.other_contents(run, results.contents(datasets.load()[0], run["pretrained"]))
        if problem:
            raise ValueError(f"{folder} {problem}, and is left as it is. Pass another --output_dir.")


def _trial(
    main: Callable[[], None], arguments: list[str], ranges: dict[str, Suggest], folder: Path, trial: optuna.Trial
) -> float:
    job, own_folder = tfpar.init(), folder / f"trial-{trial.number}"
    flags.FLAGS([*arguments, f"--output_dir={own_folder}"])
    for name, suggest in ranges.items():
        flags.FLAGS[name].value = suggest(trial)
    results.after_each_epoch.append(tfpar.PruningCallback(trial, "val_accuracy").on_epoch_end)
    try:
        main()
    except SystemExit as stop:  # it had finished when the sweep was killed
        if stop.code:
            raise
    return job.broadcast(read_json(own_folder / "metrics.json")["validation_accuracy"] if job.is_chief else 0.0)
