"""`python -m benchmarks.presets [CHECK ...]`: the figures of docs/presets.md. Reads DATA.

Features come from the cache, and each draw's figures are kept in `--results`, so it resumes where it stopped.
"""

import json
import warnings
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import Tensor

from benchmarks.best import base_to_new, best, best_few
from benchmarks.fitted import Figures, Fitted, balanced, percent, promises
from benchmarks.photos import NAMES
from benchmarks.situations import Encoded
from protect.atomic import write_files
from protect.classifier.calibration import Calibration
from protect.classifier.estimation import even_weights
from protect.classifier.names import NameReader
from protect.classifier.photos import Photos
from protect.classifier.preset import HeadClassifier, Recipe
from protect.fitting import DEFAULT_BACKBONE
from protect.terminal import format_table

STRENGTHS = (1.0, 10.0, 100.0, 1000.0, 10000.0)  # logistic regression's C


def zero_shot_is_right(data: Encoded, photos: Photos) -> Tensor:
    classifier = HeadClassifier.zero_shot(data.tower, data.tree, Recipe(NameReader(data.tower.backbones[0])))
    return classifier.score(photos.features).logits.argmax(-1) == data.labels(photos)


def logistic(data: Encoded, train: Photos, test: Photos, seed: int) -> float:
    """On the embedding, with the C that does best on the validation photos."""
    dim, (_, val) = (
        data.tower.backbones[0].dim,
        replace(data, split="val").draw(data.labels(train).bincount().tolist(), seed),
    )

    def accuracy(model: LogisticRegression, photos: Photos) -> float:
        return 100 * model.score(photos.features[:, :dim].float(), photos.targets)

    models = (
        LogisticRegression(C=c, max_iter=300).fit(train.features[:, :dim].float(), train.targets) for c in STRENGTHS
    )
    return accuracy(max(models, key=lambda model: accuracy(model, val)), test)


def shots(data: Encoded, seed: int) -> Iterator[tuple[str, Figures]]:
    for count in ("1", "4", "16"):
        train, test = data.draw(data.counts(count, seed), seed)
        hits = {"zero-shot": zero_shot_is_right(data, test), "fast": Fitted(data, train, seed).is_right(test)}
        figures = {name: percent(is_right) for name, is_right in hits.items()}
        yield f"{count} shots", figures | {"logistic": logistic(data, train, test, seed)}


def uneven(data: Encoded, seed: int) -> Iterator[tuple[str, Figures]]:
    for situation in ("dealt", "tail"):
        train, test = data.draw(data.counts(situation, seed), seed)
        labels, counts = data.labels(test), data.labels(train).bincount(minlength=len(data.tree.leaves))
        few, figures = (counts[labels] == 1) | (counts[labels] == 2), {}
        for name, is_right in (
            ("zero-shot", zero_shot_is_right(data, test)),
            ("fast", Fitted(data, train, seed).is_right(test)),
        ):
            figures[name] = balanced(is_right, labels)
            figures[f"{name}, 1 or 2 photos"] = balanced(is_right[few], labels[few])
        yield situation, figures


def promise(data: Encoded, seed: int) -> Iterator[tuple[str, Figures]]:
    draws = {name: data.draw(data.counts(name, seed), seed) for name in ("16", "4", "1", "dealt", "tail")}
    train, test = draws["4"]
    # Saved again, as by a phone's or an editor's export: other bytes, and features that differ by rounding.
    noise = 1 + 0.01 * torch.randn(train.features.shape, generator=torch.Generator().manual_seed(seed))
    draws["copies"] = train + replace(train, keys=train.keys + 1, features=(train.features * noise).half()), test
    for name, (train, test) in draws.items():
        fitted = Fitted(data, train, seed)
        yield name, promises(data.tree, fitted.learner.cross_validate(), fitted.score(test.features), test.targets)


def bursts(data: Encoded, seed: int) -> Iterator[tuple[str, Figures]]:
    train, test = data.bursts(seed)
    fitted = Fitted(data, train, seed)
    yield "bursts", promises(data.tree, fitted.learner.cross_validate(), fitted.score(test.features), test.targets)


def unlabelled(data: Encoded, seed: int) -> Iterator[tuple[str, Figures]]:
    for situation, is_messy in (("1", False), ("4", False), ("16", False), ("dealt", False), ("1", True), ("4", True)):
        train, test = data.draw(data.counts(situation, seed), seed)
        others, test = data.unlabelled(train, test, is_messy, seed)
        fitted = Fitted(data, train, seed, unlabelled=others)
        figures = {"without": balanced(Fitted(data, train, seed).is_right(test), test.targets)}
        figures |= promises(data.tree, fitted.learner.cross_validate(), fitted.score(test.features), test.targets)
        yield situation + ", uneven with strangers" * is_messy, figures


def precision(data: Encoded, seed: int) -> Iterator[tuple[str, Figures]]:
    """Fitted in floating point or in int8, and run in either."""
    exact, rounding = data.draw(data.counts("16", seed), seed), replace(data, precision="int8")
    draws = {"float": exact, "int8": [rounding.encode(data.items(photos)) for photos in exact]}
    for fitted_in, (train, _) in draws.items():
        fitted = Fitted(data, train, seed)
        held_out = fitted.learner.cross_validate()
        for run_in, (_, test) in draws.items():
            figures = {"leaf": percent(fitted.is_right(test)), "zero-shot": percent(zero_shot_is_right(data, test))}
            figures |= promises(data.tree, held_out, fitted.score(test.features), test.targets)
            yield f"{fitted_in} to {run_in}", figures


def absent(data: Encoded, seed: int) -> Iterator[tuple[str, Figures]]:
    """A tenth of the classes have no photos. They are in the tree and never occur, or occur and are not in the tree."""
    tree, counts = data.tree, torch.tensor(data.counts("absent", seed))
    train, test = data.draw(counts.tolist(), seed)
    is_known, kept = counts[data.labels(test)] > 0, tree.leaves[counts > 0]
    pruned = tree.pruned_to(kept.tolist())
    node_there = torch.zeros(len(tree), dtype=torch.long).index_copy_(0, kept, pruned.leaves)
    known = test.where(is_known)
    without = Fitted(data, replace(train, targets=node_there[train.targets]), seed, pruned)
    with_names = Fitted(data, train, seed).is_right(test)

    held_out = without.learner.cross_validate()
    assert held_out
    calibration = Calibration.fit(pruned, held_out)
    doubt, far = (calibration.doubt(without.score(features).evidence) for features in (test.features, data.strangers))
    before = balanced(without.is_right(replace(known, targets=node_there[known.targets])), known.targets)
    yield (
        "",
        {
            "cost of names that never occur": before - balanced(with_names[is_known], known.targets),
            "found by name": balanced(with_names[~is_known], test.targets[~is_known]),
            "found by zero-shot": balanced(zero_shot_is_right(data, test)[~is_known], test.targets[~is_known]),
            "AUROC": 100 * roc_auc_score(is_known, doubt.known, sample_weight=even_weights(test.targets)),
            "strangers flagged": percent(far.known <= 0.5),
            "own flagged": balanced(doubt.known[is_known] <= 0.5, known.targets),
        },
    )


QUICK = (shots, uneven, absent, promise, bursts, unlabelled)
CHECKS: dict[str, Callable[[Encoded, int], Iterator[tuple[str, Figures]]]] = {
    check.__name__: check for check in (*QUICK, precision, best, best_few, base_to_new)
}


def main() -> None:
    warnings.filterwarnings("ignore", module="sklearn")  # of one photo a class
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "checks", nargs="*", metavar="CHECK", help=f"of {', '.join(CHECKS)}; by default the first {len(QUICK)}"
    )
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--split", choices=("val", "test"), default="val", help="test is for the final figures alone")
    parser.add_argument("--datasets", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("output/presets"), help="delete it after a change")
    arguments = parser.parse_args()

    table: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name in arguments.datasets:
        data = Encoded(name, arguments.backbone, arguments.split)
        for check in arguments.checks or list(CHECKS)[: len(QUICK)]:
            for seed in range(1, arguments.draws + 1):
                file = (
                    arguments.results
                    / arguments.backbone.replace("/", "-")
                    / f"{data.split}-{check}-{name}-{seed}.json"
                )
                if not file.exists():
                    write_files({file: json.dumps(dict(CHECKS[check](data, seed)))})
                for situation, figures in json.loads(file.read_bytes()).items():
                    for figure, value in figures.items():
                        table[f"{check} {situation}".strip(), figure][name].append(value)
    rows = [
        [
            *key,
            *(f"{fmean(row[name]):.1f}" if name in row else "" for name in arguments.datasets),
            f"{fmean(map(fmean, row.values())):.1f}",
        ]
        for key, row in table.items()
    ]
    print(format_table(["", "", *arguments.datasets, "mean"], rows))


if __name__ == "__main__":
    main()
