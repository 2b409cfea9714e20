"""Counts what the CPU does for a step on a device, with meta tensors in the device's place."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import anchorkit as ak

META = torch.device("meta")
_NO_WORK = "empty", "_unsafe_view", "unsafe_split"  # The last two are views that autograd is not told of.


class HostWork(TorchDispatchMode):
    """Lists a step's operations, kernel launches included, and its uploads.

    Views and bare allocations are left out. A meta tensor holds no values, so a wait raises an error.
    """

    def __init__(self):
        super().__init__()
        self.operations, self.uploads = [], []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "anchorkit":  # Run the Triton backend, rather than only find the shapes.
            with self:
                return function._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments)
        result = function(*arguments, **keywords or {})
        tensors = [leaf for leaf in tree_leaves((arguments, result)) if isinstance(leaf, torch.Tensor)]
        if {tensor.device.type for tensor in tensors if tensor.ndim} == {"cpu", "meta"}:
            self.uploads.append((function.__name__, (keywords or {}).get("non_blocking", False)))
        if not function.is_view and not any(word in function.__name__ for word in _NO_WORK):
            self.operations.append(function.__name__)
        return result


@contextlib.contextmanager
def counted():
    """Give a `HostWork` on the Triton backend, in which a launch is noted and nothing is compiled or run."""
    from triton.runtime.jit import KernelInterface

    work = HostWork()

    def note(kernel, _):
        return lambda *_, **__: work.operations.append(f"launch {kernel.fn.__name__}")

    with mock.patch.object(KernelInterface, "__getitem__", note), ak.backend("triton"), work:
        yield work


def warm_step(name, from_maps, packed=False, images=8, boxes=20):
    """Return the `HostWork` of a preset's second `loss` and backward pass, with its targets on the device."""
    recipe = ak.preset(name)
    anchors = recipe.anchors(device=META)
    image = {
        "boxes": torch.empty(boxes, 5 if recipe.oriented else 4, device=META),
        "labels": torch.empty(boxes, dtype=int, device=META),
    }
    targets = recipe.pack(anchors, [image] * images) if packed else [image] * images
    for _ in range(2):
        leaves = []
        second = _head(recipe, anchors, images, from_maps, leaves, None) if recipe.one_to_one else None
        predictions = _head(recipe, anchors, images, from_maps, leaves, second)
        with counted() as work:
            sum(recipe.loss(predictions, anchors, targets).values()).backward()
    assert all(leaf.grad is not None for leaf in leaves)
    return work


def _head(recipe, anchors, images, from_maps, leaves, one_to_one):
    def leaf(*shape):
        leaves.append(torch.empty(images, *shape, device=META, requires_grad=True))
        return leaves[-1]

    def maps(columns):
        return [leaf(level.anchors_per_cell * columns, *level.grid_size) for level in anchors.levels]

    head = recipe.head
    if not from_maps:
        outputs = leaf(len(anchors), head.logits), leaf(len(anchors), head.box_channels)
        return ak.Predictions(
            *outputs, leaf(len(anchors)) if head.confidence else None, one_to_one=one_to_one
        )
    if head.confidence == "objectness":
        return ak.Predictions.from_maps(maps(5 + head.logits), num_classes=head.logits)
    return ak.Predictions.from_maps(
        maps(head.logits),
        maps(head.box_channels),
        box_channels=head.box_channels,
        objectness=maps(1) if head.confidence else None,
        one_to_one=one_to_one,
    )
