"""One suite for every registered trainer, the examples among them."""

import pytest
import torch

from protect.encoders.backbone import Backbone
from protect.encoders.linear import use_plain_products
from protect.encoders.text import KEPT_BYTES
from protect.hierarchy.building import tree_from_paths
from protect.hierarchy.cuts import evaluation_cuts
from protect.hierarchy.metrics import best_in_cut, judge
from protect.trainers.base import seed_everything
from protect.trainers.inference import Scorer
from protect.trainers.launch import launch
from protect.trainers.method import Step
from protect.trainers.methods.coop import CoOp
from protect.trainers.native import MethodTrainer, register_method
from protect.trainers.objectives import ProTeCt
from protect.trainers.plugins import load_plugins
from protect.trainers.registry import TRAINER_REGISTRY
from protect.trainers.step import TrainingStep
from tests.support import REPO, TAXONOMY, build_trainer, write_backbone, write_photos

load_plugins(map(str, (REPO / "docs/examples").glob("*.py")))
TRAINERS = list(TRAINER_REGISTRY)


def frozen_weights(trainer):
    return [
        tensor.to_dense().clone()
        for tower in (trainer.backbone.text, trainer.backbone.image)
        for tensor in tower.state_dict().values()
    ]


@torch.no_grad()
def outputs(trainer, names=None):
    trainer.set_model_mode("eval")
    images = next(iter(trainer.test_loader))["img"]
    if not isinstance(trainer, MethodTrainer):
        return trainer.model_inference(images)
    method = trainer.model
    return Scorer(method, names or trainer.tree.texts[1:])(
        images if method.prompts_images else method.frozen_features(images)
    )


@pytest.mark.parametrize("name", TRAINERS)
def test_trainer(settings, tmp_path, name):
    settings |= {"TRAINER.NAME": name, "OPTIM.MAX_EPOCH": 12, "DATALOADER.TRAIN_X.BATCH_SIZE": 24}
    trainer = build_trainer(settings | {"TRAINER.PROTECT.BETA": 0, "TRAINER.LORA.PATCH_SHARE": 1})
    frozen, before, losses = frozen_weights(trainer), trainer.state.tensors(), []
    step = trainer.forward_backward
    trainer.forward_backward = lambda batch: losses.append(measured := step(batch)) or measured
    trainer.train()

    assert all(map(torch.equal, frozen, frozen_weights(trainer)))
    unchanged = [
        key for key, tensor in trainer.state.tensors().items() if key in before and torch.equal(tensor, before[key])
    ]
    assert not unchanged
    if trainer.state.optimizers:
        assert losses[-1]["loss"] < losses[0]["loss"]

    evaluation = {
        "EVAL.ONLY": True,
        "EVAL.MODEL_DIR": settings["OUTPUT_DIR"],
        "OUTPUT_DIR": tmp_path / "again",
        "SEED": 9,
    }
    reloaded = build_trainer(settings | evaluation)
    reloaded.evaluate_only()
    assert reloaded.metrics == trainer.metrics
    torch.testing.assert_close(outputs(reloaded), outputs(trainer))

    new_classes = settings | evaluation | {"OUTPUT_DIR": tmp_path / "new", "DATASET.SUBSAMPLE_CLASSES": "new"}
    if isinstance(trainer, MethodTrainer):
        assert launch(new_classes)["images"] == 12
        # By name: a label's score does not depend on the other labels.
        together = outputs(reloaded, ["submarine", "dog", "mammal"])
        for column, label in enumerate(["submarine", "dog", "mammal"]):
            torch.testing.assert_close(outputs(reloaded, [label])[:, 0], together[:, column], atol=1e-4, rtol=1e-4)
    else:
        with pytest.raises(ValueError, match="does not fit"):
            launch(new_classes)


def test_every_trainable_method_of_the_papers_has_a_twin():
    methods = ["CoOp", "CoCoOp", "MaPLe", "KgCoOp", "ProGrad", "TCP", "PromptSRC", "DAPT", "IVLP", "VPT"]
    assert {f"{name}_ProTeCt" for name in methods} <= set(TRAINERS)


@pytest.mark.parametrize("name", ["CoOp_ProTeCt", "KgCoOp_ProTeCt", "MaPLe_ProTeCt"])
def test_encoding_only_the_names_needed_changes_nothing(settings, name):
    trainer = build_trainer(
        settings | {"TRAINER.NAME": name, "TRAINER.PROTECT.BETA": 0.9, "DATALOADER.TRAIN_X.BATCH_SIZE": 1}
    )
    trainer.state.optimizers["method"].step = lambda: None
    step, batch, results = trainer.training_step, next(iter(trainer.train_loader_x)), []
    for select in (step._select, lambda *_: step.every_column):
        step._select = select
        seed_everything(1)
        results.append([trainer.forward_backward(batch), [parameter.grad for parameter in step.parameters]])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in TRAINERS if name.endswith("_ProTeCt")] + ["LoRAHead"])
def test_a_step_stays_on_its_device_and_never_reads_from_it(tiny, settings, name):
    """Meta tensors have no values: reading one fails, and so does mixing one with a tensor left on the CPU."""
    meta = torch.device("meta")
    tree = tree_from_paths(path.split("/") for path in TAXONOMY).to(meta)
    method = TRAINER_REGISTRY.get(name).method_class.from_settings(
        settings, Backbone(tiny, "bf16", meta), tree.leaf_texts
    )
    method.prototypes = torch.empty(7, 24, device=meta)  # DAPT's, which it computes before training
    method.reader = lambda names: torch.zeros(len(names), 24)  # LoRAHead's, which reads them once
    images, labels = torch.empty(5, 3, 32, 32, device=meta), torch.empty(5, dtype=torch.long, device=meta)
    frozen = method.frozen_features(images)
    step = TrainingStep(method, ProTeCt(tree, cut_per_image=True, path_weight=1))
    measured = step(images if method.prompts_images else frozen, labels, labels, lambda: frozen)
    assert {tensor.device for tensor in [*measured.values(), *(p.grad for p in method.parameters())]} == {meta}


def test_judging_never_reads_from_the_device():
    tree = tree_from_paths(path.split("/") for path in TAXONOMY)
    cuts = evaluation_cuts(tree).to("meta")
    outcomes = judge(tree.to("meta"), torch.empty(6, len(tree), device="meta"), tree.leaves, cuts)
    assert {(column.device.type, column.shape) for column in vars(outcomes).values()} == {("meta", (6,))}


def test_a_cut_of_nodes_that_cannot_be_named_is_not_won_by_the_root():
    logits, cut = torch.tensor([[0, -torch.inf, -torch.inf, 1]]), torch.tensor([False, True, True, False])
    assert best_in_cut(logits, cut).tolist() == [1]


@pytest.mark.parametrize("name", ["CoCoOp", "DAPT", "MaPLe", "ProGrad", "PromptSRC", "TCP"])
def test_the_compiler_captures_a_step_whole(tmp_path, settings, name):
    """The papers' other methods are parts of these."""
    shallow = {"image_size": 32, "layers": 2, "width": 48, "head_width": 16, "patch_size": 8}
    folder = write_backbone(tmp_path, vision_cfg=shallow, text_cfg={"width": 32, "heads": 2, "layers": 2})
    backbone = Backbone(str(folder), "fp32", torch.device("cpu"))
    use_plain_products(backbone.text)
    use_plain_products(backbone.image)
    tree = tree_from_paths(path.split("/") for path in TAXONOMY)
    method_class = TRAINER_REGISTRY.get(name).method_class
    method = method_class.from_settings(settings | {"TRAINER.TCP.BLOCK": 1}, backbone, tree.leaf_texts)
    method.prototypes = torch.randn(7, 24)
    step = TrainingStep(method, ProTeCt(tree, beta=0.5, cut_per_image=True, path_weight=1))

    torch.compiler.reset()
    compiled = torch.compile(step.forward, fullgraph=True, backend="aot_eager")
    for stance in ("default", "fail_on_recompile"):  # other images, labels and cuts need no other graph
        images, labels, results = torch.randn(5, 3, 32, 32), torch.randint(6, (5,)), []
        frozen, cuts = method.frozen_features(images), step.objective.draw_cuts(labels)
        batch = images if method.prompts_images else frozen, labels, tree.leaves[labels], cuts, lambda x=frozen: x
        for forward in (step.forward, compiled):
            with torch.compiler.set_stance(stance):
                results.append([step.backward(*forward(*batch)), [parameter.grad for parameter in step.parameters]])
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_class_specific_context_refuses_other_names(settings, tmp_path):
    settings |= {"TRAINER.COOP.CSC": True}
    with pytest.raises(ValueError, match="can score only its own classes"):
        launch(settings | {"OUTPUT_DIR": tmp_path / "twin"})
    metrics = launch(settings | {"TRAINER.NAME": "CoOp", "DATASET.SUBSAMPLE_CLASSES": "base"})
    assert "by_tree" in metrics
    assert "by_name" not in metrics
    new = {"EVAL.ONLY": True, "EVAL.MODEL_DIR": settings["OUTPUT_DIR"], "DATASET.SUBSAMPLE_CLASSES": "new"}
    with pytest.raises(ValueError, match="cannot score other names"):
        launch(settings | new | {"OUTPUT_DIR": tmp_path / "new"})


def test_dapts_terms_are_the_specified_ones(settings):
    trainer = build_trainer(settings | {"TRAINER.NAME": "DAPT"})
    method, shots = trainer.model, trainer.shots
    method.before_training(shots)
    images, text = (torch.nn.functional.normalize(torch.randn(n, 24, device=trainer.device)) for n in (2, 6))
    terms = method.terms(Step(torch.tensor([1, 4], device=trainer.device), images, text, None, None))
    prototypes = torch.stack([shots.frozen_features()[shots.labels == label].mean(0) for label in (1, 4)])
    torch.testing.assert_close(terms["intra"].value, (images - prototypes).square().sum() / (24 * 2))
    torch.testing.assert_close(terms["inter"].value, torch.pdist(text).square().mul(-2).exp().mean())


def test_promptsrc_ends_as_the_gaussian_average_of_its_epochs(settings):
    gaussian = {"TRAINER.PROMPTSRC.GPA_MEAN": 2, "TRAINER.PROMPTSRC.GPA_STD": 1.5}
    trainer, epochs = build_trainer(settings | {"TRAINER.NAME": "PromptSRC"} | gaussian), []
    after_epoch = trainer.after_epoch
    trainer.after_epoch = lambda: epochs.append(trainer.model.ctx.detach().clone()) or after_epoch()
    trainer.train()
    weights = torch.exp(-((torch.tensor([1.0, 2, 3], device=trainer.device) - 2) ** 2) / (2 * 1.5**2))
    torch.testing.assert_close(
        trainer.model.ctx.data, torch.einsum("e,emw->mw", weights / weights.sum(), torch.stack(epochs))
    )


def test_prograd_starts_as_zeros_and_then_the_template(backbone):
    method = TRAINER_REGISTRY.get("ProGrad").method_class(backbone, ["dog"], 6, "yes")
    assert not method.ctx[:2].any()
    assert torch.equal(method.ctx[2:], backbone.text.embed(backbone.tokenizer.encode("a photo of a")))
    with pytest.raises(ValueError, match="at least 8"):
        TRAINER_REGISTRY.get("ProGrad").method_class(backbone, ["dog"], 4, "yes", dataset="OxfordPets")


def test_ten_thousand_names_keep_a_bounded_part_of_their_activations(tiny, monkeypatch):
    monkeypatch.setitem(KEPT_BYTES, "cpu", 30e6)
    backbone = Backbone(tiny, "fp32", torch.device("cpu"))

    def bytes_kept(count):
        method, sizes = TRAINER_REGISTRY.get("CoOp").method_class(backbone, ["a"]).to(backbone.device), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            method.encode_names([f"{index:05}" for index in range(count)]).sum().backward()
        assert method.ctx.grad.any()
        return sum(sizes)

    assert bytes_kept(10_000) < 1.2 * bytes_kept(2_000)


def test_the_example_dataset(settings, tmp_path):
    for split in ("train", "held"):
        write_photos(tmp_path / "flowerpots" / split, [path.rpartition("/")[2] for path in TAXONOMY], 5)
    (tmp_path / "flowerpots/tree.txt").write_text("\n".join(TAXONOMY))
    own = {"DATASET.NAME": "Flowerpots", "DATASET.ROOT": tmp_path, "DATASET.TREE": "", "DATASET.TEST_FOLDER": "held"}
    metrics = launch(settings | own)
    assert metrics["images"] == 30
    assert "by_name" in metrics


def test_a_name_is_registered_once():
    with pytest.raises(ValueError, match="already registered"):
        TRAINER_REGISTRY.register()(type("CoOp", (), {}))


def test_only_steps_known_to_be_fixed_may_be_replayed(settings, monkeypatch):
    monkeypatch.setattr(TRAINER_REGISTRY, "_classes", dict(TRAINER_REGISTRY._classes))
    promising = register_method(type("Promising", (CoOp,), {"has_fixed_step": True}))
    register_method(type("Silent", (CoOp,), {}))
    register_method(type("Heir", (promising,), {}))
    TRAINER_REGISTRY.register()(type("OwnLoop", (TRAINER_REGISTRY.get("CoOp"),), {}))
    names = ["CoOp", "Promising", "Silent", "Heir", "OwnLoop", "CoOp_ProTeCt"]  # on a CPU the last picks its names
    trainers = {name: build_trainer(settings | {"TRAINER.NAME": name, "USE_CUDA": False}) for name in names}
    assert [name for name, trainer in trainers.items() if trainer.has_fixed_step] == ["CoOp", "Promising"]
