"""Chooses, from a graph's sizes alone, the options that a user left out.

Work is counted in floating-point operations of a matrix product, and never measured, so that the same graph gets the
same options on a busy machine as on an idle one. Two AVX2 cores do about 1.3e11 in a second.
"""

import math
from dataclasses import replace
from typing import Any, Literal, NamedTuple, get_args

from typing_extensions import Unpack

from ..data.dataset import Dataset
from .recipe import MOST_FOR_ALL, Recipe, RecipeOptions

Effort = Literal["quick", "normal", "best"]
EFFORTS = get_args(Effort)


class Allowance(NamedTuple):
    """What an effort may spend."""

    work: float  # on the run itself; the width shrinks to fit it
    steps: int  # that a run should take, as far as `epochs` allows
    epochs: tuple[int, int]  # the least and the most
    draws: int  # how often an epoch should draw each entity as a negative
    width: float  # the most reals in a vector, over the square root of the number of examples
    trial_work: float  # on each trial
    trial_epochs: int  # the most in each trial


ALLOWANCES: dict[Effort, Allowance] = {
    "quick": Allowance(work=5e12, steps=2000, epochs=(4, 40), draws=7, width=1, trial_work=0, trial_epochs=0),
    "normal": Allowance(work=26e12, steps=5000, epochs=(9, 100), draws=10, width=2, trial_work=2e12, trial_epochs=12),
    "best": Allowance(work=240e12, steps=12000, epochs=(26, 300), draws=30, width=4, trial_work=4e12, trial_epochs=30),
}
AVERAGE = 0.2
# However small the allowance, a large graph gets this many reals. With the average's copy, its four tables then take
# less memory than three of 256 reals.
_LEAST_DIM, _MOST_DIM = 160, 2048
_DIM_STEP = 32
# The numbers that a table may have before memory, and not work, limits the width.
_MOST_TABLE_NUMBERS = 1 << 27
# The average is one more copy of the table, so a larger one gets none unless the user asks.
_MOST_AVERAGED_NUMBERS = 192_000_000
_MOST_FOR_ALL, _LEAST_NEGATIVES, _MOST_NEGATIVES = 3000, 100, 2000
_MOST_BATCH, _LEAST_STEPS_IN_AN_EPOCH = 500, 16

# The work of a step's Python; of one real of an example, in lookups, penalties and updates; and of one real of a pair,
# in the three products of a loss.
_STEP_WORK, _ROW_WORK, _PAIR_WORK = 2e8, 1200, 6
# What a pair costs under an L1 distance, which is no matrix product, in multiples of that.
_L1_COSTS = {"transe": 3, "rotate": 5}
# An encoder's work for one real of an edge and of an entity, and for one of a layer's weights with each entity.
_EDGE_WORK, _NODE_WORK, _LAYER_WORK = 60, 1000, 12


def recipe_for(dataset: Dataset, effort: Effort, **given: Unpack[RecipeOptions]) -> Recipe:
    """Completes the given options. The penalty, the rate and the relation weight are where the trials start from."""
    allowance, recipe = ALLOWANCES[effort], Recipe.of(**given)
    entities, examples = len(dataset.entities), 2 * len(dataset.train)

    def choose(**options: Any) -> None:
        nonlocal recipe
        recipe = replace(recipe, **{name: value for name, value in options.items() if name not in given})

    choose(batch_size=_within(round(examples / _LEAST_STEPS_IN_AN_EPOCH, -1), 20, _MOST_BATCH), precision="auto")
    steps = math.ceil(examples / recipe.batch_size)
    choose(epochs=_within(allowance.steps / steps, *allowance.epochs))

    # Adagrad moves an entity with few triples only a few times in an epoch, so each move must go further.
    is_sparse, is_product = examples < 10 * entities, recipe.model in ("complex", "distmult")
    if recipe.model != "rotate" and is_sparse:
        choose(lr=0.3)
    if is_product:  # the widest and longest runs overfit a sparse graph, which a narrow trial does not show
        choose(n3=0.01 if entities <= 5000 else 0.1 if is_sparse and effort == "best" else 0.05)
    # Rare entities overfit first, so they get more of N3. The largest graphs skip this, as it adds to each step's time.
    if is_product and recipe.loss == "ce" and entities <= MOST_FOR_ALL:
        choose(n3_power=0.5)
    # Predicting the relation teaches more where there are many to tell apart, until it costs more than the entities.
    if is_product and recipe.loss == "ce" and 100 <= len(dataset.relations) <= 1000:
        choose(relation_weight=4.0)

    widest = _within(allowance.width * math.sqrt(examples), 2 * _DIM_STEP, _MOST_DIM) // _DIM_STEP * _DIM_STEP
    choose(dim=widest)

    def fits() -> bool:
        return recipe.epochs * epoch_work(dataset, recipe) <= allowance.work

    # Scoring every entity is a little more accurate, but a sample's saving is better spent on width.
    if recipe.negatives == "auto":
        recipe = replace(recipe, negatives="all")
        drawn = allowance.draws * recipe.batch_size * entities / examples
        count = _within(50 * round(drawn / 50), _LEAST_NEGATIVES, _MOST_NEGATIVES)
        if entities > recipe.batch_size + count and not (entities <= _MOST_FOR_ALL and fits()):
            recipe = replace(recipe, negatives=count)
    # A sample seldom has the query's anchor. On the largest graphs, the two further lookups would slow a long run.
    if is_sparse and is_product and recipe.loss == "ce" and recipe.negatives != "all" and entities <= MOST_FOR_ALL:
        choose(anchor_weight=0.3)
    for dim in range(widest - _DIM_STEP, _LEAST_DIM - 1, -_DIM_STEP):
        if not fits() or entities * recipe.dim > _MOST_TABLE_NUMBERS:
            choose(dim=dim)
    choose(average=AVERAGE if entities * recipe.dim <= _MOST_AVERAGED_NUMBERS else 0.0)
    return recipe


def epoch_work(dataset: Dataset, recipe: Recipe) -> float:
    """Estimates an epoch's work, for a recipe whose `negatives` is not "auto"."""
    entities, examples = len(dataset.entities), 2 * len(dataset.train)
    candidates = min(recipe.batch_size + recipe.negatives, entities) if isinstance(recipe.negatives, int) else entities
    pair_work = _PAIR_WORK * (_L1_COSTS.get(recipe.model, 1) if recipe.p == 1 else 1)
    pairs = candidates + 2 * len(dataset.relations) * bool(recipe.relation_weight)  # each relation has an inverse
    step_work = _STEP_WORK + recipe.dim * candidates * _ROW_WORK / 4
    if recipe.encoder != "none":
        step_work += recipe.dim * (_EDGE_WORK * examples + (_NODE_WORK + _LAYER_WORK * recipe.dim) * entities)
    return examples * recipe.dim * (_ROW_WORK + pair_work * pairs) + math.ceil(examples / recipe.batch_size) * step_work


def _within(value: float, least: int, most: int) -> int:
    return min(max(round(value), least), most)
