"""Fits a small network that tells validation triples from other candidates, and so gives each candidate a confidence.

A confidence c is the chance that a triple which is not a validation triple would be in a second held-out sample of the
same size. The two samples are alike and disjoint, so a candidate is a validation triple with the odds c to 1. That is
the likelihood which the fit maximises: binary cross-entropy on the logit log c.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, embedding, logsigmoid

# These were chosen by two-fold cross-validation on the validation triples of FB15k-237 and CoDEx-S.
_HIDDEN, _PENALTY, _STEPS = 16, 3.0, 100
_SAMPLE = 100_000  # about the most negatives that the fit sees


class Confidence(nn.Module):
    """Adds to the unfitted estimate a linear term and one hidden layer, both with a bias for each relation.

    Args:
        features: [C, F], whose means and deviations standardise every later input.
        num_relations: R.
        generator: The source of the first weights.
    """

    def __init__(self, features: Tensor, num_relations: int, generator: torch.Generator) -> None:
        super().__init__()
        self.mean, self.deviation, width = features.mean(0), features.std(0).clamp(min=1e-3), features.shape[1]
        self.bias = nn.Parameter(torch.zeros(1 + _HIDDEN))
        self.linear, self.output = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(_HIDDEN))
        self.hidden = nn.Parameter(torch.randn(width, _HIDDEN, generator=generator) / width**0.5)
        self.by_relation = nn.Parameter(torch.zeros(num_relations, 1 + _HIDDEN))

    def forward(self, features: Tensor, relations: Tensor, unfitted: Tensor) -> Tensor:
        """Returns the logits [C] of the confidence."""
        inputs, biases = (features - self.mean) / self.deviation, embedding(relations, self.by_relation) + self.bias
        hidden = torch.tanh(inputs @ self.hidden + biases[:, 1:])
        return unfitted + inputs @ self.linear + biases[:, 0] + hidden @ self.output


def fit(features: Tensor, relations: Tensor, unfitted: Tensor, labels: Tensor, num_relations: int) -> Confidence:
    """Fits a `Confidence` to C candidates, of which `labels` [C] marks the validation triples. It is deterministic."""
    generator = torch.Generator().manual_seed(0)
    model = Confidence(features, num_relations, generator)
    # The fit sees every positive and a sample of the negatives, which favours the promising ones. Weights undo that.
    chances = (unfitted.argsort(descending=True, stable=True).argsort() + 1) ** -0.5
    chances = (chances * _SAMPLE / chances.sum()).clamp(max=1).masked_fill(labels, 1)
    rows = torch.rand(len(labels), generator=generator) < chances
    inputs, targets, weights = (
        (features[rows], relations[rows], unfitted[rows]),
        labels[rows].float(),
        1 / chances[rows],
    )
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=_STEPS, history_size=20, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = binary_cross_entropy_with_logits(logsigmoid(model(*inputs)), targets, weights, reduction="sum")
        penalty = sum(weight.square().sum() for weight in (model.linear, model.output, model.hidden, model.by_relation))
        loss = (loss + _PENALTY * penalty) / targets.sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return model
