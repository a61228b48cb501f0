"""`--sweep`: trains a recipe once for each trial of its flags, and names the best by validation score."""

import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path

import optuna
from absl import flags
from tfpar.recipes import command, locations
from tfpar.recipes.classifier import results, training
from tfpar.recipes.classifier.settings import NAMES, read_run, refusal

import tfpar

flags.DEFINE_multi_string("sweep", [], "A flag to vary: name=a,b,c or name=low:high or name=low:high:log.")
flags.DEFINE_integer("trials", 10, "With --sweep, how many runs to make.", lower_bound=1)
flags.DEFINE_integer("trials_at_once", None, "Default: one worker for each GPU, or each core.", lower_bound=1)
flags.DEFINE_integer("workers_per_trial", 1, "The replicas of each trial.", lower_bound=1)

_SOURCE = ("dataset", "pretrained", "validation_fraction", "seed")  # what decides the splits and the weights
Suggest = Callable[[optuna.Trial], object]
Main = Callable[[training.Listener | None], None]


def run(main: Main, recipe: str) -> None:
    """`command.run`, for a recipe that can be swept."""
    command.run(lambda: _sweep(main, recipe) if flags.FLAGS.sweep else main(None))


def read_range(text: str) -> tuple[str, Suggest]:
    name, _, values = (each.strip() for each in text.partition("="))
    if name not in NAMES or not values:
        raise ValueError(f"--sweep={text} must be a flag's name, `=` and its values. The flags are {', '.join(NAMES)}.")
    parser = flags.FLAGS[name].parser
    try:
        if ":" not in values or parser.flag_type() not in ("int", "float"):
            choices = list(dict.fromkeys(parser.parse(each.strip()) for each in values.split(",")))
            return name, lambda trial: trial.suggest_categorical(name, choices)
        first, last, *scale = (each.strip() for each in values.split(":"))
        low, high, log = parser.parse(first), parser.parse(last), bool(scale)
        if scale not in ([], ["log"]) or not low <= high < float("inf") or (log and low <= 0):
            raise ValueError("write low:high, or low:high:log with a low above 0")
    except ValueError as error:
        raise ValueError(f"--sweep={text} cannot be read: {error}.") from None
    method = f"suggest_{parser.flag_type()}"
    return name, lambda trial: getattr(trial, method)(name, low, high, log=log)


def _sweep(main: Main, recipe: str) -> None:
    given, ranges = flags.FLAGS, dict(map(read_range, flags.FLAGS.sweep))
    if tfpar.init().num_workers > 1:
        raise ValueError("A sweep starts its own workers. Run it with `python`, and pass --workers_per_trial.")
    if twice := [name for name in ranges if given[name].present]:
        raise ValueError(f"--{twice[0]} is both set and swept. Leave out one of the two.")
    fixed = [given[name].serialize() for name in NAMES if given[name].present]
    identity = "\n".join([f"# {recipe}", *fixed, *sorted(f"--sweep={each}" for each in given.sweep), ""])
    folder = _claim(given.output_dir or f"runs/sweep-{hashlib.sha256(identity.encode()).hexdigest()[:6]}", identity)
    _require_same_contents(folder)
    arguments = [
        sys.argv[0],
        *fixed,
        *filter(None, (given[name].serialize() for name in ("checkpoint_every", "export"))),
    ]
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
    print(f"The best run, by validation score, is in {folder / f'trial-{study.best_trial.number}'}")


def _claim(output_dir: str, identity: str) -> Path:
    if locations.is_url(output_dir):
        raise ValueError("A sweep keeps its trials in a database file. Pass an --output_dir on a disk.")
    file = locations.as_path(output_dir) / "sweep.txt"
    if not locations.has_contents(file):
        locations.write(file, identity.encode())
    elif file.read_text(encoding="utf-8-sig") != identity:
        raise refusal(file.parent, f"holds the sweep of {file}")
    return file.parent


def _require_same_contents(folder: Path) -> None:
    """Refuses a sweep whose images or weights have changed, which its finished trials would not notice."""
    runs = filter(None, (read_run(each) for each in folder.glob("trial-*") if each.is_dir()))
    for stored in {tuple(run[name] for name in _SOURCE): run for run in runs if run["contents"]}.values():
        data, _, backbone = training.prepare({name: stored[name] for name in NAMES})
        if problem := results.other_contents(stored, results.contents(data, backbone)):
            raise refusal(folder, problem)


def _trial(main: Main, arguments: list[str], ranges: dict[str, Suggest], folder: Path, trial: optuna.Trial) -> float:
    own_folder = folder / f"trial-{trial.number}"
    flags.FLAGS([*arguments, f"--output_dir={own_folder}"])
    for name, suggest in ranges.items():
        setattr(flags.FLAGS, name, suggest(trial))  # which also marks the flag as given
    try:
        main(tfpar.PruningCallback(trial, "val_score").on_epoch_end)
    except SystemExit as stop:  # it had finished when the sweep was killed
        if stop.code:
            raise
    return results.read_metrics(own_folder)["validation_score"]
