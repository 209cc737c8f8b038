"""PyKEEN's entry points, with the fused loops and evaluator in place of its own. Their results are all PyKEEN's."""

from collections.abc import Callable
from functools import update_wrapper, wraps
from types import FunctionType
from typing import Any

from pykeen import evaluation, training
from pykeen.hpo import hpo
from pykeen.pipeline import api

from .evaluator import RankBasedEvaluator
from .guards import NotFused, OtherVersion
from .sampled import SLCWATrainingLoop
from .training import LCWATrainingLoop

_FUSED = {
    training.LCWATrainingLoop: LCWATrainingLoop,
    training.SLCWATrainingLoop: SLCWATrainingLoop,
    evaluation.RankBasedEvaluator: RankBasedEvaluator,
}


def _fused_class(kind: type, job: str) -> type:
    if kind not in _FUSED and not issubclass(kind, tuple(_FUSED.values())):
        NotFused(f"the adapter has no counterpart of {kind.__module__}.{kind.__name__}").log(job)
    return _FUSED.get(kind, kind)


@wraps(api.pipeline, assigned=("__doc__", "__annotations__"))
def pipeline(*, training_loop: Any = None, evaluator: Any = None, **options: Any) -> Any:
    """`pykeen.pipeline.pipeline`, with its two training loops and its `RankBasedEvaluator` fused."""
    loop_class = training.training_loop_resolver.lookup(training_loop)
    given = isinstance(evaluator, evaluation.Evaluator)
    evaluator_class = type(evaluator) if given else evaluation.evaluator_resolver.lookup(evaluator)
    fused_loop, fused_evaluator = _fused_class(loop_class, "Training"), _fused_class(evaluator_class, "Evaluation")
    # The fused classes keep no state between runs, so an object can change between one of them and its base.
    try:
        if given:
            evaluator.__class__ = fused_evaluator
        result = api.pipeline(training_loop=fused_loop, evaluator=evaluator if given else fused_evaluator, **options)
    finally:
        if given:
            evaluator.__class__ = evaluator_class
    result.training_loop.__class__ = loop_class
    if type(getattr(result.stopper, "evaluator", None)) is fused_evaluator:
        result.stopper.evaluator.__class__ = evaluator_class
    return result


def _calling(function: Any, replacement: Any) -> Callable[..., Any]:
    """A copy of one of PyKEEN's functions, that calls `replacement` in place of its namesake. PyKEEN is not changed.

    Its search cannot simply be given the fused loop: for any class but its own sLCWA loop, even a subclass, it ignores
    the negative sampler and its ranges. And whatever it is given ends up in the configurations that it saves.
    """
    name, codes = replacement.__name__.lstrip("_"), (function.__code__, *function.__code__.co_consts)
    if not any(name in getattr(code, "co_names", ()) for code in codes):

        @wraps(function)
        def unfused(*arguments: Any, **options: Any) -> Any:
            OtherVersion(f"a call of {name} in {function.__qualname__}").log("The pipeline")
            return function(*arguments, **options)

        return unfused
    scope = {**function.__globals__, name: replacement}
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(copy, function, assigned=("__doc__", "__annotations__", "__qualname__"))
    copy.__module__ = __name__  # where pickle will look for it, when it is sent to another process
    return copy


pipeline_from_config = _calling(api.pipeline_from_config, pipeline)
pipeline_from_path = _calling(api.pipeline_from_path, pipeline_from_config)
replicate_pipeline_from_config = _calling(api.replicate_pipeline_from_config, pipeline_from_config)
replicate_pipeline_from_path = _calling(api.replicate_pipeline_from_path, replicate_pipeline_from_config)


class _Objective(hpo.Objective):
    __call__ = _calling(hpo.Objective.__call__, pipeline)


_search = _calling(hpo.hpo_pipeline, _Objective)


@wraps(hpo.hpo_pipeline, assigned=("__doc__", "__annotations__"))
def hpo_pipeline(**options: Any) -> Any:
    """`pykeen.hpo.hpo_pipeline`, with a fused `pipeline` for each trial."""
    if options.get("training_loop") is SLCWATrainingLoop:
        options["training_loop"] = training.SLCWATrainingLoop
    result = _search(**options)
    result.objective.__class__ = hpo.Objective
    return result


hpo_pipeline_from_config = _calling(hpo.hpo_pipeline_from_config, hpo_pipeline)
hpo_pipeline_from_path = _calling(hpo.hpo_pipeline_from_path, hpo_pipeline_from_config)
