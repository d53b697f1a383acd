"""What to expect of a model on new photos, as its held-out ones show it."""

from dataclasses import dataclass

import torch

from protect.classifier.calibration import HeldOut
from protect.hierarchy.tree import Tree

WEAKEST = 5


@dataclass(frozen=True)
class Outlook:
    accuracy: float  # of the best leaf, in percent
    is_lower_bound: bool  # the photos were mostly the only ones of their class, or were chosen for being hard
    photos: int
    weakest: list[tuple[str, float, int]]  # leaves, with their accuracy and how many photos that is of

    @classmethod
    def of(cls, tree: Tree, held_out: HeldOut, has_hard_photos: bool = False) -> "Outlook":
        right, weights, labels = held_out.is_right.float(), held_out.weights, held_out.labels
        counted = ~held_out.alone
        tried = labels[counted].bincount(minlength=len(tree.leaves))
        hits = torch.zeros(len(tried)).index_add_(0, labels[counted], right[counted])
        # Ranked as if each had one more photo right, so that one unlucky photo does not head the list.
        order = ((hits + 1) / (tried + 1)).argsort(stable=True)[:WEAKEST].tolist()
        weakest = [
            (tree.names[tree.leaf_nodes[label]], 100 * (hits[label] / tried[label]).item(), int(tried[label]))
            for label in order
            if hits[label] < tried[label]
        ]
        accuracy = 100 * (weights @ right / weights.sum()).item()
        return cls(accuracy, has_hard_photos or held_out.is_mostly_alone, len(held_out.photos.unique()), weakest)

    def describe(self) -> str:
        about = "at least" if self.is_lower_bound else "about"
        lines = [f"Expect the right leaf for {about} {self.accuracy:.0f}% of new photos ({self.photos:,} held out)."]
        if self.is_lower_bound:
            lines.append("For a closer figure, run `protect calibrate` on ordinary photos of other scenes.")
        if self.weakest:
            classes = ", ".join(f"{name} ({accuracy:.0f}% of {count})" for name, accuracy, count in self.weakest)
            lines.append(f"Weakest: {classes}.")
        return "\n".join(lines)
