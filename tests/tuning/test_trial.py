"""The trial's rules and the record of its runs, with a trainer that only looks up its scores."""

import json
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from support.shapes import write_shapes

import anchorkit as ak
from anchorkit.analysis.fitting.comparison import Arm
from anchorkit.training.loop import Diverged
from anchorkit.tuning.runs import Job, Runs
from anchorkit.tuning.time_left import TimeLeft
from anchorkit.tuning.trainer import Score
from anchorkit.tuning.trial import GIVEN, _choose, _survivors


@dataclass
class AreaNetwork:
    description = "a network whose cost is its input's area"

    def multiply_adds(self, recipe, image_sizes):
        return recipe.resize.input_size[0] ** 2 * (2 if recipe.generator.strides[0] == 4 else 1)


@dataclass
class ScriptedTrainer:
    """Scores a run by its finest stride, and diverges where there is no score."""

    scores: dict
    settings: dict = field(default_factory=dict)
    tasks: list = field(default_factory=list)
    untrained: tuple = ()  # the starting model's AP on its own input, and on the winner's
    name = "anchorkit"
    network = AreaNetwork()
    epochs = 4
    description = "Training nothing."
    delivers_weights = False
    starting_size = None

    def inputs(self):
        return self.settings

    def trained_on(self, dataset):
        return None

    def starting_score(self, dataset, device, image_size=None, tiling=None):
        return Score(self.untrained[image_size is not None], 0) if self.untrained else None

    def starting_checkpoint(self, run, image_size):
        return run.with_name(f"start-at-{image_size}.pt")

    def has_weights(self, folder):
        return (folder / "weights").exists()

    def can_adopt(self, task):
        return False

    def train(self, task, report):
        self.tasks.append(task)
        if (ap := self.scores.get(task.recipe.generator.strides[0])) is None:
            raise Diverged("The loss became nan.")
        task.folder.mkdir(exist_ok=True)
        (task.folder / "weights").touch()
        return Score(ap + task.seed / 1000, ap)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return ak.read_dataset(write_shapes(tmp_path_factory.mktemp("shapes"), count=30))


@pytest.fixture
def trial(dataset, tmp_path, monkeypatch):
    def run(trainer, data=dataset, **options):
        recipe = ak.preset("yolov8", image_size=32)
        monkeypatch.setattr("anchorkit.tuning.arms.arms_of", lambda *_: [(recipe, trainer)])
        return ak.fit(data, recipe, budget=2, trial=tmp_path / "runs", **options)

    return run


def arm(name, *ap):
    return Arm(name, None, 1.0, 10, ap, ap, (), ())


def test_weak_arms_are_dropped_but_the_given_recipe_stays_while_it_is_close():
    arms = [arm(GIVEN, 0.27), arm("a", 0.30), arm("b", 0.29), arm("c", 0.28), arm("d", 0.1)]
    assert _survivors(arms, 2, 0.5) == [GIVEN, "a", "b"]
    assert _survivors([arm(GIVEN, 0.1), *arms[1:]], 5, 0.5) == ["a", "b", "c"]
    assert _survivors([arm(GIVEN, 0.005), arm("a", 0.02)], 2, 0.5) == [GIVEN, "a"]


@pytest.mark.parametrize(
    ("best", "is_fine_tuned", "chosen"),
    [
        ((0.5, 0.51), False, "a"),
        ((0.24, 0.28), False, GIVEN),
        ((0.24, 0.28), True, "a"),
        ((0.22, 0.3), True, GIVEN),
    ],
)
def test_the_given_recipe_is_replaced_only_on_evidence(best, is_fine_tuned, chosen):
    assert _choose(arm("a", *best), arm(GIVEN, 0.20, 0.22), is_fine_tuned)[0].name == chosen


@pytest.mark.parametrize("stable", [4, 8])
def test_a_diverged_arm_loses_and_is_not_trained_again(trial, stable):
    trainer = ScriptedTrainer({stable: 0.1})
    for _ in range(2):
        result = trial(trainer)
        assert result.recipe.generator.strides[0] == stable and result.trial.best.epochs == 4
        assert "Training diverged for" in result.trial.verdict
    assert [task.epoch for task in trainer.tasks] == [1, 1, 2, 4]


@pytest.mark.parametrize(
    ("untrained", "sentence"),
    [
        ((0.1, 0.1), "Before fine-tuning, the model scored 10.0."),
        ((0.1, 0.2), "the model scored 10.0, and 20.0 at 32 px."),
        ((0.1, 0.4), "keeps your weights. They score 40.0 validation mAP50-95 at 32 px,"),
        ((0.4, 0.1), "keeps your weights. They score 40.0 validation mAP50-95,"),
    ],
)
@pytest.mark.filterwarnings("ignore:The data has no val split")
def test_a_winner_must_beat_the_untrained_model_on_the_same_input(trial, untrained, sentence):
    trainer = ScriptedTrainer({4: 0.3, 8: 0.2}, untrained=untrained)
    trainer.delivers_weights = True
    result = trial(trainer)
    assert sentence in result.summary
    if max(untrained) > 0.3:
        assert result.checkpoint.name == ("start-at-32.pt" if untrained[1] > 0.3 else "start-at-None.pt")
        assert result.recipe.generator.strides[0] == 8


@pytest.mark.filterwarnings("ignore:The data has no val split")
def test_the_untrained_model_is_scored_once_if_the_winner_keeps_its_input(trial):
    trainer = ScriptedTrainer({4: 0.3, 8: 0.2}, untrained=(0.1,))  # A second score would be an IndexError.
    trainer.delivers_weights, trainer.starting_size = True, 32
    assert "Before fine-tuning, the model scored 10.0." in trial(trainer).summary


def test_a_trial_in_which_every_arm_diverges_says_what_to_change(trial):
    with pytest.raises(ak.AnchorkitError, match=r"diverged in every arm\. Lower learning_rate"):
        trial(ScriptedTrainer({}))


@pytest.mark.parametrize("held_out", [None, 0.5])
def test_candidates_are_never_fitted_to_the_images_that_score_the_runs(dataset, tmp_path, held_out):
    from anchorkit.tuning.trial import Trial

    planned = Trial(dataset, ScriptedTrainer({}), tmp_path, 1, 1, "cpu", None, None)
    fitted_to = planned.fitting_split(held_out, 0).fitting.image_names
    assert fitted_to and set(fitted_to).isdisjoint(planned.runs.dataset.split("val").image_names)


def test_a_changed_setting_is_refused_even_if_it_was_only_left_out(trial):
    trial(ScriptedTrainer({4: 0.2, 8: 0.1}, {"lr0": "0.1"}))
    with pytest.raises(ak.AnchorkitError, match=r"was trained with lr0 0\.1, not unset"):
        trial(ScriptedTrainer({4: 0.2, 8: 0.1}))


@pytest.mark.parametrize("change", ["label", "pixels"])
def test_changed_validation_data_is_refused(trial, tmp_path, change):
    labels = write_shapes(tmp_path / "shapes", count=10)
    trainer = ScriptedTrainer({4: 0.2, 8: 0.1})
    trial(trainer, labels)
    validation = trainer.tasks[0].dataset.split("val")
    if change == "pixels":
        validation.image_paths[0].write_bytes(validation.image_paths[1].read_bytes())
    else:
        content = json.loads(labels.read_text())
        next(box for box in content["annotations"] if box["image_id"] == validation.image_ids[0])["bbox"][
            2
        ] -= 1
        labels.write_text(json.dumps(content))
    with pytest.raises(ak.AnchorkitError, match="other images or labels"):
        trial(trainer, labels)


def test_a_run_that_was_deleted_is_trained_again(trial):
    trainer = ScriptedTrainer({4: 0.2, 8: 0.2})
    folder = trial(trainer, seeds=1).trial.arms[0].runs[0]
    (folder / "weights").unlink()
    trainer.tasks.clear()
    trial(trainer, seeds=1)
    assert {task.folder for task in trainer.tasks} == {folder}


@pytest.mark.parametrize("name", ["compare.json", "runs.json", "as-given-seed1/notes.txt"])
def test_a_file_of_someone_elses_is_refused_before_any_training(trial, tmp_path, name):
    theirs = tmp_path / "runs" / name
    theirs.parent.mkdir(parents=True)
    theirs.write_text('{"mine": 1}')
    trainer = ScriptedTrainer({4: 0.2, 8: 0.1})
    with pytest.raises(ak.AnchorkitError, match=name.partition("/")[0]):
        trial(trainer)
    assert theirs.read_text() == '{"mine": 1}' and not trainer.tasks


def test_two_comparisons_cannot_share_a_folder_at_once(dataset, tmp_path):
    first, second = (Runs(dataset, tmp_path, [ScriptedTrainer({})], "cpu", None, None) for _ in range(2))
    with first.opened(1), pytest.raises(ak.AnchorkitError, match="another comparison"), second.opened(1):
        second.train([Job(GIVEN, 0, 1)])


def test_the_time_left_follows_the_rate_so_far_and_each_arms_compute(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("anchorkit.tuning.time_left.time", clock)
    left = TimeLeft()
    left.plan({"resumed": (10, 1), "twice the compute": (10, 2)})
    left.advance("resumed", 4)
    assert str(left) == ""
    clock.monotonic = lambda: 360
    left.advance("resumed", 6)
    assert str(left) == "About 1 h 12 min left."  # An epoch takes 3 minutes, and 4 + 2 × 10 are left.
