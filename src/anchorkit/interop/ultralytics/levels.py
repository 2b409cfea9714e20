"""Adds and drops the levels of a trained Ultralytics model, and keeps what it has learnt.

Ultralytics' trainer builds a checkpoint's YAML afresh and copies the weights in by name. So the result must
be laid out exactly as its new YAML builds, which is why that YAML is built here too.
"""

import copy
import dataclasses
import math
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from anchorkit.errors import AnchorkitError
from anchorkit.interop.configs.checkpoint import reading
from anchorkit.interop.configs.ultralytics.export import (
    assignment_notes,
    checked_strides,
    head_settings,
    training_size,
)
from anchorkit.interop.configs.ultralytics.levels import Rewiring, rewire
from anchorkit.interop.configs.ultralytics.network import NOTE_KEY, ModelYaml
from anchorkit.interop.configs.ultralytics.read import check_orientation
from anchorkit.interop.configs.ultralytics.safety import is_layer
from anchorkit.interop.ultralytics.checkpoint import Checkpoint, import_tasks
from anchorkit.recipes.recipe import Recipe

# A new level's confidence, which is below validation's threshold of 0.001, so it detects nothing untrained.
_FIRST_CONFIDENCE = 2e-4
_PROBE_SIDE = 256


def with_recipe(checkpoint: Checkpoint, recipe: Recipe) -> Checkpoint:
    """Return the model with the recipe's levels, and with its input size among the training arguments."""
    head = checkpoint.model.model[-1]
    own = {"nc": head.nc, "reg_max": head.reg_max, "end2end": "one2one_cv2" in _branch_lists(head)}
    with reading(checkpoint.path):
        strides = checked_strides(recipe)
        check_orientation(type(head).__name__, recipe)
        for key, value in head_settings(recipe).items():
            if value != own[key]:
                raise AnchorkitError(
                    f"has {key}={own[key]}, and the recipe needs {key}={value}, which its trained weights do "
                    "not fit. Change only the levels and the input size, or write a YAML"
                )
    changed = with_strides(checkpoint, strides)
    network = ModelYaml(changed.model.yaml, tuple(int(stride) for stride in changed.model.stride))
    for note in assignment_notes(recipe, network):
        warnings.warn(note, stacklevel=2)
    return dataclasses.replace(changed, train_args=changed.train_args | {"imgsz": training_size(recipe)})


def with_strides(checkpoint: Checkpoint, strides: Collection[int]) -> Checkpoint:
    """Return a copy of the model that detects at `strides`. The same call always gives the same weights.

    Every level that stays gives the outputs that it gave before. A new level's head starts as a copy of its
    neighbour's, except for the last layer of the class branch.
    """
    if set(strides) == set(checkpoint.strides):
        return checkpoint
    with reading(checkpoint.path), torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = copy.deepcopy(checkpoint.model)
        old_strides = tuple(int(stride) for stride in model.stride)
        rewiring = rewire(ModelYaml(model.yaml, old_strides), strides)
        _check_model(model, old_strides, rewiring.network.strides)
        before = _head_outputs(model)
        _rebuild(model, rewiring, old_strides, import_tasks(checkpoint.path))
        model.to(checkpoint.dtype).float().eval()  # The new weights are rounded as saving will round them.
        after = _head_outputs(model)
        if not all(_agree(before[key], after[key]) for key in before.keys() & after.keys()):
            raise AnchorkitError("its old levels would give other outputs, so its levels cannot be changed")

    # The note tells a patched run to steer small boxes to the new level.
    note = model.yaml.pop(NOTE_KEY, None)
    if min(strides) < min(old_strides):
        model.yaml[NOTE_KEY] = {"new_stride": min(strides)}
    elif isinstance(note, dict) and note.get("new_stride") in strides:
        model.yaml[NOTE_KEY] = note
    return dataclasses.replace(checkpoint, model=model)


def _check_model(model: Any, old_strides: tuple[int, ...], new_strides: tuple[int, ...]) -> None:
    head = model.model[-1]
    kind = type(head).__name__
    if any("forward" in vars(layer) for layer in model.modules()) or None in head._modules.values():
        raise AnchorkitError("is fused for inference, so it cannot be trained. Give the run's own best.pt")
    if kind == "Segment" and new_strides[0] != old_strides[0]:
        raise AnchorkitError("makes its masks from its finest level, so that level has to stay the finest")
    if kind not in ("Detect", "v10Detect", "OBB", "OBB26", "Pose", "Pose26", "Segment"):
        raise AnchorkitError(f"has a {kind} head, whose trained weights depend on its levels as they are")


def _rebuild(model: Any, rewiring: Rewiring, old_strides: tuple[int, ...], tasks: Any) -> None:
    """Give the model the new network, made of its own layers wherever it has them."""
    built, model.save = _build(model, rewiring.network, tasks)
    layers = []
    for fresh, origin in zip(built, [*rewiring.origins, -1], strict=True):
        layer = fresh if origin is None else model.model[origin]
        if origin == -1:
            _rebuild_head(layer, fresh, old_strides, rewiring.network.strides)
        elif not _same_shapes(layer, fresh):
            raise AnchorkitError(
                f"its layer {origin} has other widths than its YAML gives, as after pruning, so Ultralytics' "
                "trainer would discard those weights"
            )
        layer.i, layer.f = fresh.i, fresh.f
        layers.append(layer)
    model.model = nn.Sequential(*layers)
    model.stride = layers[-1].stride
    model.yaml = rewiring.network.values


def _build(model: Any, network: ModelYaml, tasks: Any) -> tuple[nn.Sequential, list[int]]:
    """Return the network's untrained layers, and the numbers of those whose outputs a later one reads."""
    config = copy.deepcopy(network.values)
    for row in [*config["backbone"], *config["head"]]:
        if row[2] == "TorchVision":
            row[3][2:3] = [None]  # It would download weights that the model's own then replace.
    # Ultralytics ships modules, such as CBAM, that its parser finds only after the user has imported them.
    classes = {type(layer).__name__: type(layer) for layer in model.model.modules() if is_layer(type(layer))}
    borrowed = {name: kind for name, kind in classes.items() if name not in vars(tasks)}
    activation = tasks.Conv.default_act
    vars(tasks).update(borrowed)
    try:
        built, save = tasks.parse_model(config, _input_channels(model), verbose=False)
    finally:
        tasks.Conv.default_act = activation  # Ultralytics 8.3 leaves the YAML's in its place.
        for name in borrowed:
            delattr(tasks, name)
    tasks.initialize_weights(built)
    return built, save


def _rebuild_head(head: Any, fresh: Any, old_strides: tuple[int, ...], strides: tuple[int, ...]) -> None:
    for name, branches in _branch_lists(head).items():
        is_class_branch = name.endswith("cv3")
        rebuilt = nn.ModuleList()
        for stride, untrained in zip(strides, fresh.get_submodule(name), strict=True):
            nearest = min(old_strides, key=lambda old: abs(math.log(old / stride)))
            branch: Any = copy.deepcopy(branches[old_strides.index(nearest)])
            if _fits_inside(branch, untrained):
                branch = branch if _same_shapes(branch, untrained) else _widened(branch, untrained)
            elif not is_class_branch:  # Fine-tuning from COCO leaves that wider, and the trainer keeps it.
                raise AnchorkitError(f"its head's {name} would be narrower, so trained weights would be lost")
            if is_class_branch and stride not in old_strides:
                branch[-1].weight.zero_()
                branch[-1].bias.fill_(math.log(_FIRST_CONFIDENCE))
            rebuilt.append(branch)
        setattr(head, name, rebuilt)
    head.nl = len(strides)
    head.stride = torch.tensor(strides, dtype=torch.float32)
    head.np = sum(parameter.numel() for parameter in head.parameters())
    head.shape = None  # It then lays out its anchor points again.


def _widened(trained: nn.Module, wider: nn.Module) -> nn.Module:
    """Return `wider`, holding the trained weights and computing the same: no old channel reads a new one."""
    targets = wider.state_dict()
    for name, tensor in trained.state_dict().items():
        if tensor.dim() == 4:
            targets[name][: len(tensor)] = 0
        targets[name][tuple(map(slice, tensor.shape))] = tensor
    return wider


def _branch_lists(head: nn.Module) -> dict[str, nn.ModuleList]:
    """Return the head's lists with one branch for each level: boxes, classes, angles and so on."""
    return {name: child for name, child in head.named_children() if isinstance(child, nn.ModuleList)}


def _same_shapes(first: nn.Module, second: nn.Module) -> bool:
    others = second.state_dict()
    return all(tensor.shape == others.get(name, tensor).shape for name, tensor in first.state_dict().items())


def _fits_inside(inner: nn.Module, outer: nn.Module) -> bool:
    others = outer.state_dict()
    return all(
        name in others and all(a <= b for a, b in zip(tensor.shape, others[name].shape, strict=True))
        for name, tensor in inner.state_dict().items()
    )


def _head_outputs(model: Any) -> dict[tuple[str, int], Tensor]:
    """Return what each branch of the head gives for a fixed image, by the branch's name and stride."""
    head = model.model[-1]
    outputs = {}
    hooks = []
    for name, branches in _branch_lists(head).items():
        for stride, branch in zip(head.stride.int().tolist(), branches, strict=True):
            key = name, stride
            hooks.append(branch.register_forward_hook(lambda _, __, out, key=key: outputs.update({key: out})))
    shape = 1, _input_channels(model), _PROBE_SIDE, _PROBE_SIDE
    head.training = True  # For the head alone, this means that it decodes nothing and caches no grid.
    model(torch.rand(shape, generator=torch.Generator().manual_seed(0)))
    head.training = False
    for hook in hooks:
        hook.remove()
    return outputs


def _agree(before: Tensor, after: Tensor) -> bool:
    """Compare one branch's outputs. A widened branch that another one continues has more channels."""
    return torch.allclose(before, after[:, : before.shape[1]], rtol=1e-3, atol=1e-3, equal_nan=True)


def _input_channels(model: Any) -> int:
    return int(model.yaml.get("channels", model.yaml.get("ch", 3)))
