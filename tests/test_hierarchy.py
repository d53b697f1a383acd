"""The batched sampler, losses and metrics against the literal formulas."""

import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.literal import PlainTree
from protect.classifier.calibration import Calibration, HeldOut
from protect.classifier.familiarity import Evidence, Scores
from protect.hierarchy.analysis import Mistakes
from protect.hierarchy.building import tree_from_paths
from protect.hierarchy.cuts import cut_from_dropped, evaluation_cuts, sample_cuts
from protect.hierarchy.decoding import Decoder, Doubt, cut_at_depth, node_probabilities
from protect.hierarchy.losses import node_centric_loss, nodes_needed, path_loss, treecut_loss
from protect.hierarchy.metrics import Outcomes, judge, macro_f1
from protect.hierarchy.tree import Tree
from tests.support import is_cut, run

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
SMALL = tree_from_paths([["a"], ["b", "c"], ["b", "d", "e"], ["b", "d", "f"]])  # leaves: a, c, e, f


@st.composite
def cases(draw):
    """A tree with its labels in any order, logits for seven images, and their leaves."""
    parents = [0] + [draw(st.integers(0, node - 1)) for node in range(1, draw(st.integers(2, 25)))]
    leaves = draw(st.permutations([node for node in range(1, len(parents)) if node not in parents]))
    tree = Tree(parents, list(map(str, range(len(parents)))), leaves=leaves)
    torch.manual_seed(draw(st.integers(0, 10_000)))
    targets = tree.leaves[torch.randint(len(leaves), (7,))]
    return tree, PlainTree(parents, leaves), 3 * torch.randn(7, len(tree)) + 4 * tree.on_path(targets), targets


def nodes_in(mask):
    return mask.nonzero().flatten().tolist()


@seeded
@given(cases(), st.floats(0, 1))
def test_cuts_equal_algorithm_1(case, rate):
    tree, plain, _, _ = case
    dropped = torch.rand(4, len(tree)) < rate
    for row, cut in zip(dropped, cut_from_dropped(tree, dropped), strict=True):
        assert nodes_in(cut) == plain.cut(row.tolist())
        assert is_cut(tree, cut)


@pytest.mark.parametrize(("dropped", "cut"), [([1], [1, 6]), ([1, 2], [1, 6]), ([2], [2, 3, 6]), ([0], [3, 4, 5, 6])])
def test_cuts_of_the_papers_appendix(dropped, cut):
    tree = Tree([0, 0, 1, 1, 2, 2, 0], list("0123456"))
    assert nodes_in(cut_from_dropped(tree, torch.isin(torch.arange(7), torch.tensor(dropped)))) == cut


def test_nodes_are_dropped_at_the_rate():
    shares = sample_cuts(SMALL, 0.3, 20_000, torch.Generator().manual_seed(0)).float().mean(0)
    assert shares.tolist() == pytest.approx([0, 1, 0.3, 0.7, 0.21, 0.49, 0.49], abs=0.015)


def test_a_small_tree_gives_the_few_cuts_that_it_has():
    assert sorted(map(nodes_in, evaluation_cuts(SMALL, 100))) == [[1, 2], [1, 3, 4], [1, 3, 5, 6]]


@seeded
@given(cases())
def test_losses_and_gradients_equal_the_literal_ones(case):
    tree, plain, logits, targets = case
    logits.requires_grad_()
    cuts = sample_cuts(tree, 0.3)
    expected = plain.losses(
        lambda rows, nodes: logits[rows][:, nodes], torch.arange(7), targets.tolist(), nodes_in(cuts[0])
    )
    # What a step does not encode must not matter.
    known = logits.where(nodes_needed(tree, targets, cuts), 1e3)
    actual = treecut_loss(tree, known, targets, cuts), node_centric_loss(tree, known, targets)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(sum(actual), logits), torch.autograd.grad(sum(expected), logits))


@seeded
@given(cases(), st.booleans())
def test_metrics_equal_the_literal_ones(case, with_ties):
    tree, plain, logits, targets = case
    logits = (logits / 4).round() if with_ties else logits
    cuts = sample_cuts(tree, 0.4, 5)
    outcomes, arguments = judge(tree, logits, targets, cuts), (targets.tolist(), list(map(nodes_in, cuts)))

    def percentages(*columns):
        return [100 * column.double().mean().item() for column in columns]

    leaf = outcomes.predicted == targets
    assert percentages(leaf, outcomes.consistent, outcomes.cuts_by_name) == pytest.approx(
        plain.metrics(logits, *arguments)
    )
    by_tree = plain.scores_by_tree(logits)
    torch.testing.assert_close(tree.best_of_leaves(logits[:, tree.leaves]), by_tree)
    if not with_ties:
        assert percentages(leaf, leaf, outcomes.cuts_by_tree) == pytest.approx(plain.metrics(by_tree, *arguments))


def test_every_loss_is_cross_entropy_on_a_flat_tree():
    tree, logits, labels = Tree.flat(list("abc")), torch.randn(5, 4), torch.tensor([0, 2, 1, 1, 0])
    expected, targets = F.cross_entropy(logits[:, 1:], labels), tree.leaves[labels]
    torch.testing.assert_close(treecut_loss(tree, logits, targets, sample_cuts(tree, 0.5)), expected)
    torch.testing.assert_close(node_centric_loss(tree, logits, targets), expected)
    torch.testing.assert_close(path_loss(tree, logits, targets), expected)


def test_an_inner_target_trains_the_levels_above_it():
    logits, target = torch.randn(1, len(SMALL)), torch.tensor([SMALL.find("d")])
    leaves = logits[0, SMALL.leaves].softmax(0)
    torch.testing.assert_close(treecut_loss(SMALL, logits, target, SMALL.is_leaf[None]), -leaves[2:].sum().log())
    steps = logits[0, [1, 2]].log_softmax(0)[1] + logits[0, [3, 4]].log_softmax(0)[1]
    torch.testing.assert_close(path_loss(SMALL, logits, target), -steps)


@seeded
@given(cases())
def test_answers_at_every_depth_lie_on_one_path(case):
    tree, _, logits, _ = case
    leaf_logits = logits[:, tree.leaves]
    for depth in range(1, tree.height + 1):
        options = nodes_in(cut_at_depth(tree, depth))
        for ranking, row in zip(
            Decoder(tree, options)(leaf_logits, Doubt.none(len(logits)), 99)[0], leaf_logits, strict=True
        ):
            nodes, probabilities = zip(*ranking, strict=True)
            assert nodes[0] == tree.lineage(tree.leaf_nodes[row.argmax()])[:depth][-1]
            assert sorted(nodes) == options
            assert sum(probabilities) == pytest.approx(1)
            assert list(probabilities[1:]) == sorted(probabilities[1:], reverse=True)


def test_the_answer_comes_first_even_where_another_node_is_likelier():
    (ranking,), _ = Decoder(SMALL, [1, 2])(torch.tensor([[0.4, 0.2, 0.2, 0.2]]).log(), Doubt.none(1), 2)
    assert ranking == [(1, pytest.approx(0.4)), (2, pytest.approx(0.6))]


@pytest.mark.parametrize("accuracy", [0.8, 0.95])
def test_hedged_answers_keep_the_promise_and_no_more(accuracy):
    torch.manual_seed(0)
    labels = torch.randint(4, (24_000,))
    logits = 6 * (torch.randn(len(labels), 4) + F.one_hot(labels))  # six times too confident
    evidence, each = Evidence(*torch.ones(4, 24_000)), torch.arange(4000)
    scores = Scores(logits, evidence, evidence).rows(each)
    calibration = Calibration.fit(SMALL, HeldOut(scores, labels[each], torch.ones(4000), each, each, each < 0))
    assert calibration.temperature == pytest.approx(6, rel=0.1)
    decoder = Decoder(SMALL, None, calibration.threshold(accuracy))
    rankings, _ = decoder(
        calibration.tempered(SMALL, logits[4000:]), calibration.doubt(Evidence(*torch.ones(4, 20_000)))
    )
    answers = torch.tensor([ranking[0][0] for ranking in rankings])
    assert SMALL.contains(answers, SMALL.leaves[labels[4000:]]).float().mean() == pytest.approx(accuracy, abs=0.015)


def test_too_few_images_for_a_promise():
    assert Calibration(1.0, [0.0] * 18 + [0.7]).threshold(0.95) == pytest.approx(0.7, abs=1e-5)
    with pytest.raises(ValueError, match="at least 19 calibration images"):
        Calibration(1.0, [0.0] * 18).threshold(0.95)


def test_a_nodes_probability_is_the_sum_of_its_leaves():
    logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()
    assert node_probabilities(SMALL, logits, Doubt.none(1))[0].tolist() == pytest.approx(
        [1, 0.1, 0.9, 0.2, 0.7, 0.3, 0.4]
    )
    doubtful = node_probabilities(SMALL, logits, Doubt(torch.tensor([0.5]), torch.tensor([0.8])))
    assert doubtful[0].tolist() == pytest.approx([0.5, 0.01, 0.45, 0.02, 0.35, 0.03, 0.04])


def test_mistakes_worked_by_hand():
    target, predicted = (torch.tensor([SMALL.find(name) for name in names]) for names in ("eeea", "efcc"))
    mistakes = Mistakes(SMALL, Outcomes(target, predicted, None, None, None))
    assert mistakes.by_depth() == [75, 50, 25]
    assert mistakes.by_node() == ([4, 1, 3, 0, 3, 3, 0], pytest.approx([100, 0, 100, None, 200 / 3, 100 / 3, None]))
    expected = {"mistake_severity": 2, "hierarchical_precision": 60, "hierarchical_recall": 60, "hierarchical_f1": 60}
    assert mistakes.summary() == expected
    assert mistakes.worst_confusions(1) == [(SMALL.find("a"), SMALL.find("c"), [3])]
    assert macro_f1(target, predicted) == 25


def test_importing_it_loads_neither_open_clip_nor_yacs():
    code = (
        "import sys, pkgutil, importlib, protect.hierarchy as h;"
        "[importlib.import_module(m.name) for m in pkgutil.iter_modules(h.__path__, 'protect.hierarchy.')];"
        "print([name for name in ('open_clip', 'yacs', 'protect.hierarchy.losses') if name in sys.modules])"
    )
    assert run(sys.executable, "-c", code).stdout.strip() == "['protect.hierarchy.losses']"
