import pytest
import torch

import kgscore
from kgscore import AnswerIndex, ComplEx, DistMult, LinkPredictor, Metrics, TransE


def test_metrics_by_hand():
    metrics = Metrics.from_ranks(torch.tensor([1, 2, 4, 2.5]))
    assert (metrics.mrr, metrics.mean_rank) == pytest.approx((2.15 / 4, 2.375))
    assert [metrics.hits(k) for k in (1, 2, 3)] == [0.25, 0.5, 0.75]
    with pytest.raises(ValueError, match="start at 1, got 0"):
        Metrics.from_ranks(torch.tensor([0, 1]))


@pytest.mark.parametrize("name", ["DistMult", "ComplEx", "TransE"])
def test_equals_pykeen_on_the_same_weights(name):
    from pykeen import datasets, evaluation, models

    data = datasets.UMLS()
    model = getattr(models, name)(triples_factory=data.training, embedding_dim=16, random_seed=1)
    # Eighths are exact in any order of summation, so both libraries see the same ties, and many of them.
    for parameter in model.parameters():
        parameter.data = torch.randint(-4, 5, parameter.shape) / 8
    splits = [split.mapped_triples for split in (data.training, data.validation, data.testing)]
    theirs = evaluation.RankBasedEvaluator().evaluate(
        model, splits[2], additional_filter_triples=splits[:2], batch_size=256, use_tqdm=False
    )
    tables = model.entity_representations[0](), model.relation_representations[0]()
    known = AnswerIndex(torch.cat(splits))
    for ties in ("optimistic", "realistic", "pessimistic"):
        ours = kgscore.evaluate(getattr(kgscore, name)(), *tables, splits[2], known=known, ties=ties)
        for side, metrics in (("both", ours), ("head", ours.head), ("tail", ours.tail)):
            expected = [theirs.get_metric(f"{side}.{ties}.{key}") for key in ("mrr", "mr", "hits@1", "hits@10")]
            assert [metrics.mrr, metrics.mean_rank, metrics.hits(1), metrics.hits(10)] == pytest.approx(
                expected, rel=1e-6
            )


def test_head_queries_go_through_the_inverse_and_keep_their_filter(backend):
    entities, relations, triples = torch.randn(30, 8), torch.randn(4, 8), torch.randint(30, (200, 3))
    triples[:, 1] %= 4
    with_inverses, known = torch.cat([relations, -relations]), AnswerIndex(triples)
    direct = kgscore.evaluate(TransE(), entities, relations, triples, known=known)
    inverse = kgscore.evaluate(TransE(), entities, with_inverses, triples, known=known, inverse=torch.arange(4, 8))
    wrong = kgscore.evaluate(TransE(), entities, with_inverses, triples, known=known, inverse=torch.arange(4))
    assert torch.equal(direct.ranks, inverse.ranks)
    assert not torch.equal(direct.head.ranks, wrong.head.ranks)


def test_one_side_with_a_bias(backend):
    zeros, triple = torch.zeros(4, 2), torch.tensor([[0, 0, 1]])
    metrics = kgscore.evaluate(DistMult(), zeros, zeros, triple, known=None, sides=["tail"], bias=torch.arange(4.0))
    assert metrics.mean_rank == metrics.tail.mean_rank == 3
    with pytest.raises(AttributeError, match="no head side"):
        _ = metrics.head


def test_nan_embeddings_raise(backend):
    entities = torch.randn(5, 2)
    entities[4, 0] = torch.nan
    with pytest.raises(ValueError, match=r"ranks are NaN.*embeddings"):
        kgscore.evaluate(DistMult(), entities, torch.ones(1, 2), torch.tensor([[0, 0, 1]]), known=None)


@pytest.mark.parametrize(("triple", "column"), [([-1, 0, 0], "head"), ([0, 1, 0], "relation"), ([0, 0, 5], "tail")])
def test_a_bad_id_names_its_column(triple, column):
    with pytest.raises(IndexError, match=f"the {column} column of triples"):
        kgscore.evaluate(DistMult(), torch.ones(5, 2), torch.ones(1, 2), torch.tensor([triple]), known=None)


def test_dropout_is_off_during_evaluation_and_back_afterwards():
    model = LinkPredictor(ComplEx(), 30, 2, 8, encoder=torch.nn.Dropout(0.5), reciprocal=True)
    triples = torch.randint(2, (20, 3))
    assert torch.equal(*(model.evaluate(triples, known=None).ranks for _ in range(2)))
    assert model.encoder.training


@pytest.mark.parametrize("ties", ["optimistic", "realistic", "pessimistic"])
@pytest.mark.parametrize("decoder", [ComplEx("halves"), TransE(margin=1.0)], ids=str)
def test_with_every_entity_as_a_candidate_the_ranks_are_the_usual_ones(one_per_device, monkeypatch, decoder, ties):
    monkeypatch.setattr(kgscore.models.evaluation, "_CANDIDATES_AT_ONCE", 500)
    # Small integers score exactly, with many ties.
    entities, relations, bias = (torch.randint(-2, 3, shape).float() for shape in ((12, 4), (24, 4), (12,)))
    triples = torch.randint(12, (150, 3))
    everyone = {side: torch.rand(150, 13).argsort(1) - 1 for side in ("head", "tail")}
    for known, inverse in ((None, None), (AnswerIndex(triples), torch.arange(12, 24))):
        options = {"known": known, "inverse": inverse, "bias": bias, "ties": ties}
        own = kgscore.evaluate(decoder, entities, relations, triples, candidates=everyone, **options)
        assert torch.equal(own.ranks, kgscore.evaluate(decoder, entities, relations, triples, **options).ranks)


def test_each_triple_is_ranked_among_its_own_rivals(one_per_device):
    # In bfloat16, the scores 256 and 257 would tie.
    entities = torch.tensor([[1, 1], [256, 0], [256, 1], [300, 0], [0, 0]], dtype=torch.bfloat16)
    given = DistMult(), entities, entities[:1], torch.tensor([[0, 0, 1], [0, 0, 1]])
    rivals = {"tail": torch.tensor([[2, 3, 3], [4, -1, 1]])}
    assert kgscore.evaluate(*given, known=None, sides="tail", candidates=rivals).ranks.tolist() == [4, 1]
    for options, message in [
        ({"candidates": rivals}, "candidates has no 'head'"),
        ({"candidates": rivals, "among": torch.arange(3)}, "not both"),
        ({"candidates": {"tail": rivals["tail"][:1]}, "sides": "tail"}, "one entry per triple"),
    ]:
        with pytest.raises(ValueError, match=message):
            kgscore.evaluate(*given, known=None, **options)
