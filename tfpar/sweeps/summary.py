"""A sweep's best trials, as a table."""

import collections
from typing import Any

import optuna
from optuna.trial import TrialState

from tfpar.diagnostics.tables import table

ERROR = "error"  # the user attribute that says why a trial failed
_ROWS = 10
_WORDS = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


def as_text(study: optuna.Study) -> str:
    trials = study.get_trials(deepcopy=False)
    counts = collections.Counter(_WORDS.get(trial.state, "not finished") for trial in trials)
    lines = [f"{len(trials)} trial(s): {', '.join(f'{count} {word}' for word, count in counts.items())}."]
    if best := _best(study):
        names = list(dict.fromkeys(name for trial in best for name in trial.params))
        rows = [
            [
                str(trial.number),
                ", ".join(map(_cell, trial.values)),
                *(_cell(trial.params.get(name, "")) for name in names),
                f"{trial.duration.total_seconds():.0f}" if trial.duration else "",
            ]
            for trial in best
        ]
        lines += table([["trial", "value", *names, "seconds"], *rows], text_columns=0)
    failed = [trial for trial in trials if trial.state == TrialState.FAIL and ERROR in trial.user_attrs]
    lines += [f"Trial {trial.number} failed: {_cell(trial.user_attrs[ERROR])[:200]}" for trial in failed[:_ROWS]]
    return "\n".join(lines)


def _best(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    """With several values, those that no other trial beats in all."""
    complete = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    among = study.best_trials if len(study.directions) > 1 else complete
    is_maximum = study.directions[0] == optuna.study.StudyDirection.MAXIMIZE
    return sorted(among, key=lambda trial: trial.values[0], reverse=is_maximum)[:_ROWS]


def _cell(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else " ".join(str(value).split())
