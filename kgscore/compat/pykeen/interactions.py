"""The `Formula` of each of PyKEEN's interactions.

Each is made by a function with the name of PyKEEN's class, less "Interaction", which takes the interaction and whether
the candidates are tails. In a docstring, h, r and t are the vectors of the head, the relation and the tail. In the
code, `a` is the anchor's, `r` the relation's and `e` the candidates'.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import add, itemgetter, mul, sub
from typing import Any

import torch
from pykeen import utils
from pykeen.nn import Embedding
from torch import Tensor, nn
from torch.fft import irfft, rfft

from ...arguments import METRICS
from ...models.lookups import tensors_of
from ...options import Side
from ...runtime.modes import autocast_dtype
from ..unmodified import library_class
from .formula import MAX_CANCELLATION, Formula, LazyScores, Map, Vectors, as_matrix, gather
from .guards import COMPLEX_DTYPES, REAL_DTYPES, NotFused, OtherVersion, representations, require_unmodified_model


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1)


def DistMult(interaction: Any, tail: bool) -> Formula:
    """sum(h r t)"""
    return Formula(mul, ignores_autocast=True)


def CP(interaction: Any, tail: bool) -> Formula:
    """DistMult, with one table for heads and another for tails, which PyKEEN hands to each side."""
    return Formula(mul)


def ComplEx(interaction: Any, tail: bool) -> Formula:
    """Re sum(h r conj(t))"""
    return Formula(lambda a, r: a * (r if tail else r.conj()), dtypes=COMPLEX_DTYPES, ignores_autocast=True)


def RESCAL(interaction: Any, tail: bool) -> Formula:
    """h . (r t), with r a matrix"""
    return Formula(partial(torch.einsum, "...h,...ht->...t" if tail else "...t,...ht->...h"), has_matrices=True)


def HolE(interaction: Any, tail: bool) -> Formula:
    """The query is a circular convolution for tails, and a circular correlation for heads."""
    return Formula(lambda a, r: irfft(rfft(a) * (rfft(r) if tail else rfft(r).conj()), a.shape[-1]))


def QuatE(interaction: Any, tail: bool) -> Formula:
    """-(h r) . t. The interaction's multiplication table places the 16 products of two quaternions' parts."""
    table = interaction.table if tail else interaction.table.transpose(0, 2)
    return Formula(lambda a, r: (a[..., None] * r[..., None, :]).flatten(-2) @ -table.flatten(0, 1))


def SimplE(interaction: Any, tail: bool) -> Formula:
    """The mean of two DistMult scores."""
    if library_class(interaction.base).__name__ != "DistMultInteraction":
        raise NotFused("SimplEInteraction has a base other than DistMultInteraction")
    joined = partial(torch.cat, dim=-1)
    return Formula(lambda a, r: joined(a) * joined(r) / 2, lambda e, r: joined(e), ignores_autocast=True)


def AutoSF(interaction: Any, tail: bool) -> Formula:
    """A signed sum of DistMult terms. The table joins the candidates' blocks that some term uses."""
    terms_of_block: dict[int, list[tuple[int, int, int]]] = {}
    for h, r, t, sign in interaction.coefficients:
        terms_of_block.setdefault(t if tail else h, []).append((h if tail else t, r, sign))

    def query(anchor: Vectors, relation: Vectors) -> Tensor:
        a, r = tensors_of(anchor), tensors_of(relation)
        sums: list[Any] = [sum(sign * a[i] * r[j] for i, j, sign in terms) for terms in terms_of_block.values()]
        return torch.cat(sums, -1)

    return Formula(query, lambda e, r: torch.cat([tensors_of(e)[i] for i in terms_of_block], -1), ignores_autocast=True)


def DistMA(interaction: Any, tail: bool) -> Formula:
    """h . r + r . t + h . t"""
    return Formula(add, offset=_dot)


def TransF(interaction: Any, tail: bool) -> Formula:
    """2 h . t + r . t - h . r"""
    return Formula(lambda a, r: 2 * a + (r if tail else -r), offset=lambda a, r: _dot(a, -r if tail else r))


def RotatE(interaction: Any, tail: bool) -> Formula:
    """-|h r - t|. PyKEEN takes the L2 distance whatever `p` is, and reads real vectors as (re, im, re, im, ...)."""

    def query(*vectors: Tensor) -> Tensor:
        a, r = (x if x.is_complex() else torch.view_as_complex(x.unflatten(-1, (-1, 2))) for x in vectors)
        return a * (r if tail else r.conj())

    kind = _RotatedHeads if tail else Formula
    return kind(query, metric="l2", dtypes=REAL_DTYPES + COMPLEX_DTYPES, ignores_autocast=True)


class _RotatedHeads(Formula):
    def triple_scores(self, anchor: Tensor, relation: Tensor, candidates: Tensor, ids: Tensor) -> Tensor:
        """For single triples PyKEEN always rotates the tail. The square of |h - t conj(r)| exceeds that of |h r - t| by
        (|r|^2 - 1) . (|t|^2 - |h|^2), which is 0 for moduli of 1 but still has a gradient with respect to r. For other
        moduli the two terms can cancel, so PyKEEN's interaction scores the gathered tails."""
        scores, excess = self.scores(anchor, relation, candidates), _squared_moduli(relation) - 1
        if not excess.abs().max() <= MAX_CANCELLATION * torch.finfo(excess.dtype).eps:
            tails = gather(candidates, ids.clamp(min=0).flatten()).view(*ids.shape, -1)
            return scores.activate(self.interaction(*torch.broadcast_tensors(anchor, relation, tails)))
        correction = LazyScores(excess, _squared_moduli(candidates), offset=-_dot(excess, _squared_moduli(anchor)))
        squares = scores._replace(activations=()).compute(ids).square() + correction.compute(ids)
        return scores.activate(METRICS["l2"].finish(squares.clamp(min=0)))


def _squared_moduli(vectors: Tensor) -> Tensor:
    return add(*as_matrix(vectors).square().unflatten(1, (-1, 2)).unbind(2))


def _distance(interaction: Any, query: Map, **fields: Any) -> Formula:
    """Scores as ``-|query - row|_p``, or as its p-th power."""
    if (p := interaction.p) not in (1, 2):
        raise NotFused(f"{type(interaction).__name__} has p={p!r}, and the kernels have 1 and 2")
    return Formula(query, metric="l1" if p == 1 else "l2", squared=p == 2 and bool(interaction.power_norm), **fields)


def TransE(interaction: Any, tail: bool) -> Formula:
    """-|h + r - t|"""
    return _distance(interaction, add if tail else sub, ignores_autocast=True)


def UM(interaction: Any, tail: bool) -> Formula:
    """-|h - t|"""
    return _distance(interaction, lambda a, r: a, ignores_autocast=True)


def MuRE(interaction: Any, tail: bool) -> Formula:
    """-|h m + v - t| + b_h + b_t. An entity is (vector, b), and a relation is (v, m)."""
    biased = partial(_distance, interaction, offset=lambda a, r: a[1], bias=itemgetter(1))
    if tail:
        return biased(lambda a, r: a[0] * r[1] + r[0], table=lambda e, r: e[0])
    formula = biased(lambda a, r: a[0] - r[0], table=lambda e, r: e[0] * r[1], per_relation=True)
    return replace(formula, scale=itemgetter(1)) if formula.squared else formula


def _projected(interaction: Any, tail: bool, project: Callable[..., Tensor], shift: int | None = None) -> Formula:
    """Scores as ``-|project(h, r, True) + r[shift] - project(t, r, False)|``. The flag tells heads from tails."""

    def query(a: Vectors, r: Vectors) -> Tensor:
        return (add if tail else sub)(project(a, r, tail), 0 if shift is None else r[shift])

    return _distance(interaction, query, table=lambda e, r: project(e, r, not tail), per_relation=True)


def TransH(interaction: Any, tail: bool) -> Formula:
    """Projects onto the hyperplane whose normal is the relation's first vector."""
    return _projected(interaction, tail, lambda e, r, _: e.addcmul(_dot(e, r[0])[..., None], r[0], value=-1), shift=1)


def TransR(interaction: Any, tail: bool) -> Formula:
    """Projects by the relation's matrix, and then limits the norm."""
    limit = partial(utils.clamp_norm, p=interaction.p, dim=-1, maxnorm=interaction.max_projection_norm)
    return _projected(interaction, tail, lambda e, r, _: limit(torch.einsum("...e,...er->...r", e, r[1])), shift=0)


def TransD(interaction: Any, tail: bool) -> Formula:
    """Projects by the outer product of the entity's and the relation's second vectors."""
    return _projected(interaction, tail, lambda e, r, _: utils.project_entity(e=e[0], e_p=e[1], r_p=r[1]), shift=0)


def SE(interaction: Any, tail: bool) -> Formula:
    """The relation has one matrix for heads and another for tails."""
    return _projected(interaction, tail, lambda e, r, head: torch.einsum("...e,...re->...r", e, r[0 if head else 1]))


def PairRE(interaction: Any, tail: bool) -> Formula:
    """The relation has one vector of factors for heads and another for tails."""
    return _projected(interaction, tail, lambda e, r, head: e * r[0 if head else 1])


def _network(tail: bool, network: Map, heads_at_once: int = 512, **fields: Any) -> Formula:
    """Scores as ``network(h, r) . t``. For heads, the network's outputs are the relation's table.

    `network` calls the interaction's layers, in PyKEEN's order and on its shapes, so that dropout draws the same masks
    and batch norm sees the same batch. `heads_at_once` suits ConvE, whose feature maps take 41 kB for each head.
    """
    if tail:
        return Formula(network, lambda e, r: tensors_of(e)[0], **fields)

    def table(e: Tensor, r: Vectors) -> Tensor:
        return torch.cat([network(heads, r) for heads in e.split(heads_at_once)])

    return Formula(lambda a, r: tensors_of(a)[0], table, per_relation=True, **fields)


def ConvE(interaction: Any, tail: bool) -> Formula:
    """A convolution over h and r as one image. A tail is (vector, bias)."""

    def network(h: Tensor, r: Tensor) -> Tensor:
        shape = interaction.shape_info
        sizes = (shape.input_channels, shape.image_height, shape.image_width)
        image = torch.cat([part.reshape(-1, *sizes) for part in torch.broadcast_tensors(h, r)], -2)
        return interaction.hr1d(interaction.hr2d(image).flatten(1))

    return _network(tail, network, bias=itemgetter(1)) if tail else _network(tail, network, offset=lambda a, r: a[1])


def TuckER(layers: Any, tail: bool) -> Formula:
    """The core tensor, contracted with r and then with h."""

    def normed(batch_norm: nn.Module | None, vectors: Tensor) -> Tensor:
        return vectors if batch_norm is None else batch_norm(vectors.flatten(1)).view(vectors.shape)

    def network(h: Tensor, r: Tensor) -> Tensor:
        h = layers.head_dropout(normed(layers.head_batch_norm, h))
        # PyKEEN's einsum, since a dropout mask follows the strides of its input.
        matrix = layers.relation_dropout(utils.einsum("ijk,...j->...ik", layers.core_tensor, r))
        mapped = utils.einsum("...ik,...i->...k", matrix, h)
        return layers.head_relation_dropout(normed(layers.head_relation_batch_norm, mapped))

    return _network(tail, network, heads_at_once=16384, has_matrices=True)  # each call contracts the core anew


def ERMLPE(layers: Any, tail: bool) -> Formula:
    """A perceptron on h and r side by side."""
    return _network(tail, lambda h, r: layers.mlp(torch.cat(torch.broadcast_tensors(h, r), -1).flatten(1)))


def ProjE(layers: Any, tail: bool) -> Formula:
    """An activation of a weighted sum of h and r. The score has a bias and an activation too."""
    if not isinstance(outer := layers.outer_activation, (nn.Identity, nn.Sigmoid, nn.Tanh)):
        raise NotFused("ProjEInteraction has an outer activation other than a sigmoid or tanh")
    formula = _network(tail, lambda h, r: layers.inner_activation(h * layers.d_e + (r * layers.d_r + layers.b_c)))
    activations = () if isinstance(outer, nn.Identity) else (outer,)
    return replace(formula, bias=lambda e: layers.b_p.expand(len(e)), activations=activations)


def CrossE(layers: Any, tail: bool) -> Formula:
    """An activation of c h + c h r + b. A relation is (r, c)."""

    def network(h: Tensor, r: Vectors) -> Tensor:
        crossed = r[1] * h
        combined = layers.activation(layers.bias + crossed + crossed * r[0])
        return combined if layers.dropout is None else layers.dropout(combined)

    return _network(tail, network)


_PRODUCTS = (DistMult, CP, ComplEx, RESCAL, HolE, QuatE, SimplE, AutoSF, DistMA, TransF)
_DISTANCES = (RotatE, TransE, UM, MuRE, TransH, TransR, TransD, SE, PairRE)
_NETWORKS = (ConvE, TuckER, ERMLPE, ProjE, CrossE)
# By name, so that a version of PyKEEN that lacks one of these interactions loses only that formula.
FORMULAS: dict[str, Any] = {f"{make.__name__}Interaction": make for make in (*_PRODUCTS, *_DISTANCES, *_NETWORKS)}


def formula_of(interaction: Any, side: Side) -> Formula:
    """The formula of an unmodified interaction. Raises `NotFused` if there is none."""
    name = library_class(interaction).__name__
    try:
        if name == "ClampedInteraction":  # which the SimplE model puts around its interaction
            formula, limits = formula_of(interaction.base, side), interaction.clamp_score
            formula.activations += () if limits is None else (partial(torch.clamp, min=limits[0], max=limits[1]),)
            return formula
        if name not in FORMULAS:
            raise NotFused(f"the adapter has no query map for {type(interaction).__name__}")
        formula = FORMULAS[name](interaction, side == "tail")
    except AttributeError as error:
        raise OtherVersion(f"{name}.{error.name}") from error
    formula.interaction, formula.tail = interaction, side == "tail"
    return formula


def model_formula(model: Any, side: Side) -> Formula:
    """The formula that gives a model's scores. Raises `NotFused` if the model is modified or there is none."""
    require_unmodified_model(model)
    formula, weight = formula_of(model.interaction, side), next(model.parameters(), None)
    rounds = weight is not None and autocast_dtype(weight) is not None
    if rounds and not (formula.ignores_autocast and all(isinstance(e, Embedding) for e in representations(model))):
        raise NotFused(f"under autocast, PyKEEN may round the scores of {type(model).__name__} differently")
    return formula
