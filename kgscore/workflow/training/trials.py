"""Chooses the options that no rule predicts, by short and narrow runs that are judged on validation triples."""

import math
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ..data.dataset import Dataset
from .recipe import Recipe
from .rules import ALLOWANCES, EFFORTS, Effort, epoch_work
from .trainer import Progress, Trainer

# The values that are tried for each option, in this order of options. A search walks from the rule's value to the next
# one up or, failing that, down, for as long as each wins.
TRIED_VALUES: dict[str, tuple[Any, ...]] = {
    "n3": (0.0, 0.001, 0.003, 0.01, 0.025, 0.05, 0.1, 0.2),
    "lr": (0.01, 0.03, 0.1, 0.3, 1.0),
    "relation_weight": (0.0, 0.25, 1.0, 2.0, 4.0),
}
_TRIAL_DIM = 96
# A trial takes at most this share of the run's epochs. It needs two, since relation prediction starts with the second.
_MOST_EPOCH_SHARE, _LEAST_EPOCHS = 1 / 3, 2
_VALIDATIONS = 3
# The standard deviation of the difference between two close models' reciprocal ranks for one query.
_QUERY_NOISE = 0.15
# A trial is dropped once it is this far behind the leader's MRR at the same epoch, beyond that noise.
_HOPELESS = 0.02
# A short, narrow run flatters whatever fits fast: less N3, less relation prediction, or a higher rate. A move in those
# directions must therefore win by this much more, and by most where the real run is widest and longest.
_HANDICAPS = {"normal": 0.005, "best": 0.015}
# The head start of a fast fit fades as a trial goes on, so the handicap is at least this over the trial's epochs.
_HEAD_START = 0.04
# A narrow run is a loose guide in the other directions too, so a move there must win by this much more.
_LEAST_HANDICAP = 0.005
# A higher rate is flattered most, so its handicap is at least this share of the leader's MRR. On CoDEx-S, a rate that
# wins a trial by 5% loses by 2% at the run's width.
_RATE_HANDICAP = 0.06


class Trial(NamedTuple):
    """A trial that has ended.

    Attributes:
        options: Its values of the options that are being chosen.
        epochs: The epochs that it ran, which are fewer if it was dropped.
        mrr: Its validation MRR after them.
        leads: Whether it is the best so far.
    """

    options: dict[str, float]
    epochs: int
    mrr: float
    leads: bool


def plan_search(trainer: Trainer, effort: Effort, given: Iterable[str]) -> dict[str, Any]:
    """Returns a new `Trainer.search`. No option is open without validation triples, or if trials cost too much."""
    can_try = len(trainer.validation) and _trial_recipe(trainer.dataset, trainer.recipe, effort).epochs >= _LEAST_EPOCHS
    left_out = {name: getattr(trainer.recipe, name) for name in TRIED_VALUES if name not in given}
    return {"effort": EFFORTS.index(effort), "open": left_out if can_try else {}, "curves": []}


def run_trials(trainer: Trainer, progress: Progress = iter) -> Iterator[Trial]:
    """Runs the trials that a trainer has left, and then gives it the winner's options.

    Args:
        trainer: From `new_trainer` or `resumed_trainer` with `defer_trials=True`.
        progress: Takes each epoch's batches and yields them, as in `Trainer.run_epoch`.

    Yields:
        Each trial as it ends. The trainer can then be saved, and a resumed one goes on with the next trial.
    """
    if not trainer.search or not (starts := trainer.search["open"]):
        return
    # The walk depends only on the curves, so a resumed search retraces it along those that were saved.
    curves, saved = trainer.search["curves"], iter(list(trainer.search["curves"]))
    effort = EFFORTS[trainer.search["effort"]]
    leader = _trial_recipe(trainer.dataset, trainer.recipe, effort)
    handicap = max(_HANDICAPS.get(effort, 0.0), _HEAD_START / leader.epochs)
    leading_curve: list[float] = []
    noise = _QUERY_NOISE / math.sqrt(2 * len(trainer.validation))

    def challenge(recipe: Recipe, margin: float) -> Generator[Trial, None, bool]:
        nonlocal leader, leading_curve
        if is_new := (curve := next(saved, None)) is None:
            floors = [mrr - noise - _HOPELESS for mrr in leading_curve if leading_curve[-1]]  # 0 if it diverged
            curves.append(curve := _validation_curve(trainer, recipe, floors, progress))
        if leads := not leading_curve or (len(curve) >= len(leading_curve) and curve[-1] > leading_curve[-1] + margin):
            leader, leading_curve = recipe, curve
        if is_new:
            options = {name: getattr(recipe, name) for name in starts}
            yield Trial(options, _validated_epochs(recipe)[len(curve) - 1], curve[-1], leads)
        return leads

    yield from challenge(leader, 0)
    for name, start in starts.items():
        higher, lower = [x for x in TRIED_VALUES[name] if x > start], [x for x in TRIED_VALUES[name][::-1] if x < start]
        for values, is_flattered in (higher, name == "lr"), (lower, name != "lr"):
            for value in values:
                margin = handicap if is_flattered else _LEAST_HANDICAP
                if is_flattered and name == "lr":
                    margin = max(margin, _RATE_HANDICAP * leading_curve[-1])
                if not (yield from challenge(replace(leader, **{name: value}), noise + margin)):
                    break
            if getattr(leader, name) != start:
                break
    trainer.adopt(replace(trainer.recipe, **{name: getattr(leader, name) for name in starts}))


def _trial_recipe(dataset: Dataset, recipe: Recipe, effort: Effort) -> Recipe:
    narrow = replace(recipe, dim=min(recipe.dim, _TRIAL_DIM))
    allowance = ALLOWANCES[effort]
    affordable = allowance.trial_work / epoch_work(dataset, narrow)
    epochs = min(recipe.epochs * _MOST_EPOCH_SHARE, allowance.trial_epochs, affordable)
    return replace(narrow, epochs=max(int(epochs), 1))


def _validated_epochs(recipe: Recipe) -> list[int]:
    return sorted({math.ceil(recipe.epochs * i / _VALIDATIONS) for i in range(1, _VALIDATIONS + 1)})


def _validation_curve(trainer: Trainer, recipe: Recipe, floors: list[float], progress: Progress) -> list[float]:
    """Trains by the recipe, and lists its validation MRRs up to the first that is under its floor."""
    blind = replace(trainer.dataset, test=trainer.dataset.test[:0])  # the test triples do not even filter
    trial = Trainer(blind, recipe, trainer.device)
    curve: list[float] = []
    for i, epoch in enumerate(_validated_epochs(recipe)):
        try:
            while trial.epoch < epoch:
                trial.run_epoch(progress)
        except FloatingPointError:
            return [*curve, 0.0]
        curve.append(trial.evaluate(trainer.validation).mrr)
        if i < len(floors) and curve[i] < floors[i]:
            break
    return curve
