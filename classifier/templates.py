"""Choose the templates that describe a collection's photos, which helps most with names that have none."""

import torch

from protect.classifier.collection import Collection
from protect.classifier.names import TEMPLATES, NameReader
from protect.encoders.backbone import Backbone

CANDIDATES = (
    *TEMPLATES,
    "a close-up photo of a {}.",
    "a low resolution photo of a {}.",
    "a photo of the large {}.",
    "a satellite photo of {}.",
    "a microscope image of {}.",
    "a product photo of {}.",
    "a drawing of a {}.",
    "art of the {}.",
    "a photo of a {} texture.",
    "a photo of a person doing {}.",
    "a photo of a {}, a type of animal.",
    "a photo of a {}, a type of flower.",
    "a photo of {}, a type of food.",
)
CHOSEN, CLASSES_TRIED = 2, 16


def fitting_templates(backbone: Backbone, collection: Collection) -> tuple[str, ...]:
    """The plain one, and those that bring the names nearest to their own photos."""
    labels, tree = collection.labels, collection.tree
    classes = labels[labels >= 0].unique()
    if not len(classes):
        return TEMPLATES
    classes = classes[torch.linspace(0, len(classes) - 1, min(CLASSES_TRIED, len(classes))).long()].tolist()
    embeddings = collection.photos.features[:, : backbone.dim]
    means = torch.stack([embeddings[labels == label].float().mean(0) for label in classes])
    names = NameReader(backbone, CANDIDATES).each([tree.leaf_texts[label] for label in classes])
    nearest = (names * means).sum((1, 2)).topk(CHOSEN).indices.tolist()
    return TEMPLATES[0], *(CANDIDATES[index] for index in nearest)
