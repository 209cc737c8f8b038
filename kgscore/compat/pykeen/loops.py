"""What the two training loops share: the choice, at each step, between the fused step and PyKEEN's."""

from collections.abc import Callable, Mapping
from typing import Any

from pykeen.training import TrainingLoop
from torch import Tensor

from ..stock import is_stock
from .fallback import NotFused, OtherVersion, require_method


class CheckedLoop(TrainingLoop):
    """A callback may change the model at any time, so whether it is stock is asked again at each step."""

    _batch_keys: frozenset[str]
    # None until the run's first step has compared a few scores, and False once the rest of the run is left to PyKEEN.
    _fusing: bool | None = None
    _checked_loss: tuple[Any, bool] = (None, False)  # this run's loss, and whether its fused form agrees with it

    def train(self, *arguments: Any, **options: Any) -> Any:
        try:
            require_method(TrainingLoop, "_process_batch", "batch", "start", "stop", "label_smoothing", "slice_size")
            require_method(TrainingLoop, "_create_training_data_loader", "triples_factory")
        except NotFused as reason:
            self._decline(reason)
        try:
            return super().train(*arguments, **options)
        finally:
            for name in ("_fusing", "_checked_loss"):
                vars(self).pop(name, None)

    def _process_batch(self, *arguments: Any, **options: Any) -> Tensor:
        if self._fusing is not False:
            try:
                return self._try_step(*arguments, **options)
            except NotFused as reason:
                self._decline(reason)
        return super()._process_batch(*arguments, **options)

    def _try_step(
        self,
        batch: Any,
        start: int,
        stop: int,
        label_smoothing: float = 0.0,
        slice_size: int | None = None,
        **others: Any,
    ) -> Tensor:
        if others:
            raise OtherVersion(f"a training step without {', '.join(others)}")
        self._check_batch(batch)
        return self._fused_step(batch, slice(start, stop), label_smoothing, slice_size)

    def _fused_step(
        self, batch: Mapping[str, Any], rows: slice, label_smoothing: float, slice_size: int | None
    ) -> Tensor:
        """The loss with its penalties. It may raise `NotFused` only before it has had any effect."""
        raise NotImplementedError

    def _decline(self, reason: NotFused) -> None:
        """For the rest of the run, so that a model that is not fused does not pay for the checks at every step."""
        reason.say("Training")
        self._fusing = False

    def _check_loop(self, kind: type) -> None:
        if not is_stock(self, kind):
            raise NotFused(f"{type(self).__name__} has code of its own")

    def _check_batch(self, batch: Any) -> None:
        if not isinstance(batch, Mapping):
            raise OtherVersion("batches that are mappings")
        if not self._batch_keys.issuperset(batch):
            raise NotFused(
                f"a batch has the keys {sorted(set(batch) - self._batch_keys)}, which the adapter does not know"
            )

    def _check_once(self, check: Callable[[], None]) -> None:
        if self._fusing is None:
            check()
            self._fusing = True
