"""`python -m benchmarks [NAME ...]`: each figure beside its baseline, measured in one run. Reads DATA and PRECISION."""

import sys

import torch

from benchmarks import interfaces, runtimes, scale, steps
from protect.terminal import format_table

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        steps.coop_protect,
        steps.crowded,
        steps.maple_protect,
        steps.imagenet,
        steps.cocoop,
        steps.wide,
        interfaces.evaluation,
        interfaces.predict,
        interfaces.crops,
        interfaces.accuracy,
        interfaces.memory,
        interfaces.scaling,
        runtimes.runtimes,
        scale.scale,
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"There is no benchmark {unknown.pop()}. Choose from: {' '.join(BENCHMARKS)}")
    rows = []
    for name in sys.argv[1:] or BENCHMARKS:
        torch.manual_seed(0)
        for row in BENCHMARKS[name]():
            print(*row, sep=" | ", file=sys.stderr)
            rows.append(row)
    print(f"ViT-B/16, {steps.backbone().dtype} on {steps.backbone().device}, {torch.get_num_threads()} threads")
    print(format_table(["work", "ours", "baseline", "ratio"], rows))
