"""The recipe: everything between a detector's raw outputs and its loss or its detections."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from anchorkit.assign.account import Account
from anchorkit.assign.assigner import Assigner, MatchRule, rule_of, run_assigner
from anchorkit.assign.assignment import Assignment
from anchorkit.assign.screening import finish_target_checks
from anchorkit.assign.targets import Border, TargetDicts, joined_labels, pack_targets
from anchorkit.assign.windows import Windows
from anchorkit.detect.postprocess import Candidates, DetectionDicts, Postprocess
from anchorkit.detect.selectors import Selector, SelectorTraits
from anchorkit.detect.suppression import NMS
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import BoxCoder, CoderTraits
from anchorkit.geometry.generators import AnchorGenerator, GeneratorTraits
from anchorkit.geometry.grid import AnchorGrid, Size
from anchorkit.geometry.layout import anchor_grid, as_size
from anchorkit.geometry.resize import Resize
from anchorkit.kernels import operators
from anchorkit.kernels.types import CROWD, OBJECT, OUTSIDE, Targets
from anchorkit.losses.criterion import Criterion, CriterionTraits, Step
from anchorkit.losses.regression import BoxLoss
from anchorkit.part import Count, Part, check_fields, declared
from anchorkit.predictions import HeadSpec, Predictions
from anchorkit.recipes import coherence
from anchorkit.recipes.box_head import BoxHead
from anchorkit.recipes.one_to_one import OneToOne
from anchorkit.recipes.overrides import overridden

Framework = Literal[
    "detectron2", "torchvision", "mmdet", "yolov5", "darknet", "caffe", "ultralytics", "yolox"
]


@dataclass(frozen=True)
class TrainingProposals(Part):
    """The limits that `Recipe.propose` uses in training, in place of the selector's and the postprocess's."""

    training_top_k: Count | None = 2000
    training_max_candidates: Count | None = None
    training_max_proposals: Count = 1000


@dataclass(eq=False, repr=False, kw_only=True)
class Recipe(nn.Module):
    """One detector's anchors, assignment, box coding, losses and inference. `anchorkit.preset` makes one.

    Its parts are frozen, and `replace` returns a changed copy. Its only state is the running normaliser of
    detectron2's RetinaNet, a buffer that is updated only in training mode.

    Attributes:
        name: for reports and files. It changes no result, and equality ignores it.
        framework: the framework whose config must be able to express the anchors when they are fitted.
        num_classes: foreground classes.
        plus_one: right and bottom edges name the last pixel inside, so widths are x2 − x1 + 1.
        box_head: a second stage. With one, the recipe itself is the RPN, and takes all classes as one.
        one_to_one: a second head, which is the one that detects. With one, `nms` is usually None.
        fitted_size: the input's (height, width) that `fit` chose the anchors for. A change to another size
            warns, and new anchors clear it. Equality ignores it.
    """

    name: str = "custom"
    framework: Framework | None = None
    num_classes: Count = 80
    resize: Resize
    generator: AnchorGenerator
    assigner: Assigner
    border: Border | None = None
    plus_one: bool = False
    coder: BoxCoder
    box_loss: BoxLoss
    criterion: Criterion
    selector: Selector
    postprocess: Postprocess
    nms: NMS | None
    training_proposals: TrainingProposals | None = None
    box_head: BoxHead | None = None
    one_to_one: OneToOne | None = None
    fitted_size: tuple[Count, Count] | None = None

    def __post_init__(self) -> None:
        super().__init__()
        check_fields(self)
        self._check_coherence()
        start = declared(CriterionTraits, self.criterion).running_start
        self.running_positives: Tensor | None
        running = None if start is None else torch.tensor(start, dtype=torch.float32)
        self.register_buffer("running_positives", running)

    @property
    def head(self) -> HeadSpec:
        """The outputs that the head must give for each anchor."""
        trained = self.criterion.head(1 if self.box_head else self.num_classes)
        channels = declared(CoderTraits, self.coder).box_channels
        return HeadSpec(
            trained.logits, channels, trained.softmax, trained.confidence, self.one_to_one is not None
        )

    @property
    def rule(self) -> MatchRule:
        """The assigner's rule, under which boxes share anchors only if the criterion trains them so."""
        rule = rule_of(self.assigner)
        shares = declared(CriterionTraits, self.criterion).shares_anchors
        return rule if shares is None else dataclasses.replace(rule, shares_anchors=shares)

    @property
    def num_logits(self) -> int:
        """The head's class logits for each anchor: one for each class, plus background under softmax."""
        return self.head.logits

    @property
    def has_objectness(self) -> bool:
        """Whether the head gives each anchor one more logit: YOLO's objectness, or FCOS's centre-ness."""
        return self.head.confidence is not None

    @property
    def has_points(self) -> bool:
        """Whether the anchors are points, which have no sizes to fit."""
        return declared(GeneratorTraits, self.generator).is_points

    @property
    def oriented(self) -> bool:
        """Whether its boxes are oriented: (cx, cy, w, h, angle) in targets and detections, and not xyxy."""
        return declared(CoderTraits, self.coder).oriented

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Leaving training reports any invalid targets that a GPU is still checking."""
        if not mode:
            finish_target_checks(self)
        return super().train(mode)

    def replace(self, **keywords: Any) -> "Recipe":
        """Return a new recipe with some parts or settings changed. The keywords are those of `preset`."""
        changed = overridden(self, keywords).train(self.training)
        if "fitted_size" not in keywords and changed.generator != self.generator:
            changed.fitted_size = None
        if changed.resize != self.resize:
            coherence.warn_of_other_size(changed.fitted_size, changed.resize)
        return changed

    def anchors(
        self,
        image_size: Size | int | None = None,
        *,
        grid_sizes: Sequence[Size] | None = None,
        device: torch.device | str = "cpu",
    ) -> AnchorGrid:
        """Return the anchors of one input. The most recent grids are cached.

        Args:
            image_size: the padded input's (height, width) in pixels. By default, the extent of the first of
                `grid_sizes`, or else the resize rule's largest input.
            grid_sizes: each level's (rows, columns), where they are not ⌈side / stride⌉.
        """
        grids = (
            tuple(as_size(size, "Each of grid_sizes") for size in grid_sizes)
            if grid_sizes is not None
            else None
        )
        if image_size is None:
            stride = self.generator.strides[0]
            image_size = (grids[0][0] * stride, grids[0][1] * stride) if grids else self.resize.input_size
        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        return anchor_grid(self.generator, as_size(image_size), grids, device, self.plus_one)

    def pack(self, anchors: AnchorGrid, targets: TargetDicts | Targets) -> Targets:
        """Concatenate and validate a batch's boxes, on the anchors' device. `assign` and `loss` call this.

        Args:
            targets: for each image, "boxes" (G, 4) xyxy input pixels and "labels" (G,) from 0; optionally
                "iscrowd" (G,) and "image_size", the unpadded (height, width). Or what this returned.
                An `oriented` recipe takes (G, 5) boxes.
        """
        if isinstance(targets, Targets):
            if (targets.oriented_boxes is not None) != self.oriented:
                kind, other = ("oriented", "upright") if self.oriented else ("upright", "oriented")
                raise AnchorkitError(
                    f"This recipe is for {kind} boxes, but these packed targets are {other}."
                )
            return targets
        return pack_targets(
            targets,
            anchors.image_size,
            anchors.device,
            self.num_classes,
            class_agnostic=self.box_head is not None,
            border=self.border,
            plus_one=self.plus_one,
            oriented=self.oriented,
            owner=self,
        )

    def assign(
        self, anchors: AnchorGrid, targets: TargetDicts | Targets, predictions: Predictions | None = None
    ) -> Assignment:
        """Match anchors to boxes, as `loss` trains them. Deterministic: nothing is sampled.

        Args:
            targets: as for `pack`.
            predictions: for rules that read them. Without any, YOLOv3 and v4 ignore no anchors, and the
                task-aligned assigner and SimOTA pair each box with all of its candidates.
        """
        return self._assign(self.assigner, anchors, self.pack(anchors, targets), predictions)

    def step(
        self,
        predictions: Predictions,
        anchors: AnchorGrid,
        targets: TargetDicts | Targets,
        *,
        generator: torch.Generator | None = None,
    ) -> Step:
        """Assign the targets, and return the `Step` that `loss` passes to `criterion.compute`."""
        packed = self.pack(anchors, targets)
        assignment = self._assign(self.assigner, anchors, packed, predictions)
        if self.running_positives is not None and self.running_positives.device != anchors.device:
            self.to(anchors.device)
        state = generator, self.running_positives, self.training
        return Step(predictions, anchors, packed, assignment, self.coder, self.box_loss, *state)

    def loss(
        self,
        predictions: Predictions,
        anchors: AnchorGrid,
        targets: TargetDicts | Targets,
        *,
        generator: torch.Generator | None = None,
        progress: float = 0.0,
        account: Account | None = None,
    ) -> dict[str, Tensor]:
        """Return the criterion's weighted float32 terms, such as "cls" and "box". Train on their sum.

        Args:
            generator: seeds the RPN's sampling.
            progress: from 0 in the first epoch to 1 in the last. It sets a one-to-one head's share.
            account: counts what the assignment gives each box, before any sampling.
        """
        step = self.step(predictions, anchors, targets, generator=generator)
        if account is not None:
            # An RPN takes all classes as one, but the account tells them apart.
            by_class = step.targets
            if self.box_head and not isinstance(targets, Targets):
                by_class = by_class._replace(labels=joined_labels(targets, anchors.device, self.num_classes))
            account.add(step.assignment, by_class, self.num_classes)
        terms = self.criterion.compute(step)
        if self.one_to_one is None:
            return terms

        if predictions.one_to_one is None:
            raise AnchorkitError(
                "This recipe trains two heads. Pass Predictions(..., one_to_one=Predictions(...))."
            )
        assignment = self._assign(self.one_to_one.assigner, anchors, step.targets, predictions.one_to_one)
        second = self.criterion.compute(
            dataclasses.replace(step, predictions=predictions.one_to_one, assignment=assignment)
        )
        share = self.one_to_one.share(progress)
        return {name: term.lerp(second[name], share) for name, term in terms.items()}

    def detect(
        self,
        predictions: Predictions,
        anchors: AnchorGrid,
        image_sizes: Sequence[Size] | Tensor | None = None,
    ) -> DetectionDicts:
        """Return each image's "boxes" (k, 4) xyxy input pixels, "scores" (k,) and "labels" (k,), best first.

        `image_sizes` are the unpadded (height, width) that boxes are clipped to. A two-stage recipe returns
        its test-time proposals. One with a one-to-one head takes that head's predictions, alone or as the
        `one_to_one` of the other's. An `oriented` recipe gives (k, 5) boxes.
        """
        if self.one_to_one is not None:
            predictions = predictions.one_to_one or predictions
        return self._detect(predictions, anchors, image_sizes, self.selector, self.postprocess)

    def propose(
        self,
        predictions: Predictions,
        anchors: AnchorGrid,
        image_sizes: Sequence[Size] | Tensor | None = None,
        *,
        training: bool | None = None,
    ) -> DetectionDicts:
        """Return the RPN's proposals, as `detect` does, under the limits for training or for testing.

        By default `training` follows the module's mode.
        """
        limits = self.training_proposals
        selector = self.selector
        postprocess = self.postprocess
        if self.box_head is None:
            raise AnchorkitError(
                f"The recipe {self.name!r} has one stage and makes no proposals. Use detect."
            )
        if limits is not None and (self.training if training is None else training):
            selector = dataclasses.replace(selector, top_k=limits.training_top_k)  # type: ignore[type-var]
            postprocess = dataclasses.replace(
                postprocess,
                max_candidates=limits.training_max_candidates,
                max_detections=limits.training_max_proposals,
            )
        return self._detect(predictions, anchors, image_sizes, selector, postprocess)

    def _check_coherence(self) -> None:
        head = self.head
        assigners = [self.assigner, *([self.one_to_one.assigner] if self.one_to_one else [])]
        coherence.check_orientation([*assigners, self.box_loss, self.criterion], self.coder, self.plus_one)
        coherence.check_parts(
            [self.coder, self.box_loss, self.criterion, *assigners], self.generator, self.coder
        )
        for assigner in assigners:
            coherence.check_assigner(assigner, self.generator, self.coder, head, self.border)
        coherence.check_heads(head, self.selector.head(1 if self.box_head else self.num_classes))
        quota = declared(SelectorTraits, self.selector).quota
        by_level = quota is not None and quota.within == "level"
        if self.box_head and not (by_level and head == HeadSpec(head.logits, softmax=head.softmax)):
            raise AnchorkitError(
                "A box_head needs a first stage whose selector is TopPerLevel, with one head of four deltas."
            )
        if self.box_head is None and self.training_proposals is not None:
            raise AnchorkitError("training_proposals are for a box_head. Give both or neither.")

    def _assign(
        self, assigner: Assigner, anchors: AnchorGrid, targets: Targets, predictions: Predictions | None
    ) -> Assignment:
        if predictions is not None:
            predictions.check(anchors, self.head)
            _check_batch(predictions, targets.batch_size, "targets")
        before = self.border is None or self.border.before_matching
        assignment = run_assigner(
            assigner, anchors, targets if before else targets._replace(bounds=None), predictions, self.coder
        )
        shares = declared(CriterionTraits, self.criterion).shares_anchors
        if shares is not None and shares != assignment.shares_anchors:
            are_candidates = predictions is None and rule_of(assigner).reads_predictions
            assignment = dataclasses.replace(assignment, shares_anchors=shares or are_candidates)
        if targets.bounds is not None:
            assignment = assignment.only(anchors.inside(targets.bounds))
        if targets.has_crowds:
            matched = _ignoring_crowds(assignment.matched, anchors, targets)
            assignment = dataclasses.replace(assignment, matched=matched)
        return assignment

    @torch.no_grad()
    def _detect(
        self,
        predictions: Predictions,
        anchors: AnchorGrid,
        image_sizes: Sequence[Size] | Tensor | None,
        selector: Selector,
        postprocess: Postprocess,
    ) -> DetectionDicts:
        predictions.check(anchors, self.head)
        if image_sizes is None:
            image_sizes = [anchors.image_size] * predictions.batch_size
        _check_batch(predictions, len(image_sizes), "image_sizes")
        images, indices, labels, scores = selector.select(predictions, anchors)
        selected = anchors.take(indices)
        boxes = self.coder.decode(predictions.delta_rows(images, indices), selected).float()
        candidates = Candidates(images, boxes, scores, labels, selected.levels)
        return postprocess.apply(candidates, self.nms, image_sizes, anchors.image_size, self.plus_one)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The normaliser follows the model's device but stays float32, since half types would stall it.
        if self.running_positives is not None:
            moved = fn(self.running_positives)
            keeps_dtype = moved.dtype == torch.float32
            self.running_positives = moved if keeps_dtype else self.running_positives.to(moved.device)
        return self

    def __eq__(self, other: object) -> bool:
        names = [
            field.name for field in dataclasses.fields(self) if field.name not in ("name", "fitted_size")
        ]
        return isinstance(other, Recipe) and all(
            getattr(self, name) == getattr(other, name) for name in names
        )

    def __hash__(self) -> int:
        # By identity: PyTorch finds submodules through a set, and equal recipes still have separate state.
        return id(self)

    def extra_repr(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        return ",\n".join(f"{name}={value!r}" for name, value in values if value is not None)


def _ignoring_crowds(matched: Tensor, anchors: AnchorGrid, targets: Targets) -> Tensor:
    """Ignore the background anchors that lie mostly in a crowd region, and whose centres it holds."""
    ignoring = operators.ignore_crowds(matched, anchors.tables, targets)
    if targets.oriented_boxes is None:
        return ignoring
    crowds = targets._replace(roles=torch.where(targets.roles == CROWD, OBJECT, OUTSIDE).to(torch.int8))
    return torch.where(Windows.of_centres(anchors, crowds).marked(anchors, crowds), ignoring, matched)


def _check_batch(predictions: Predictions, count: int, what: str) -> None:
    if predictions.batch_size != count:
        raise AnchorkitError(
            f"The predictions are for {predictions.batch_size} images but there are {count} {what}."
        )
