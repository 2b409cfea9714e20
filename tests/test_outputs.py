import shutil
import zipfile
from pathlib import Path

import pytest

import anchorkit as ak
from anchorkit.files import read_text, recording_reads
from anchorkit.outputs import CHECKPOINT_SIGNATURE, OutputFolder, check_outputs, new_folder, write_output

RUN = Path(__file__).parent / "fixtures" / "run-v1"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*"))


def test_only_an_empty_file_or_one_of_ours_may_be_replaced():
    ak.save_recipe(ak.preset("yolov5"), "recipe.yaml")
    Path("config.yaml").write_text(ak.export_config("yolov5", "yolov5"))
    Path("empty.csv").touch()
    with zipfile.ZipFile("ours.pt", "w") as archive:
        archive.comment = CHECKPOINT_SIGNATURE
    check_outputs(["recipe.yaml", "config.yaml", "empty.csv", "ours.pt", "new.html", None])

    with zipfile.ZipFile("trained.pt", "w") as archive:
        archive.writestr("data.pkl", CHECKPOINT_SIGNATURE)
    Path("notes.yaml").write_text("about: the anchorkit_recipe: key, written by anchorkit")
    for name, reason in {"trained.pt": "may hold trained", "notes.yaml": "anchorkit did not write"}.items():
        with pytest.raises(ak.AnchorkitError, match=f"{name}: exists, and {reason}"):
            check_outputs([name])


def test_a_copy_may_be_replaced_while_its_original_stays():
    for name, weights in {"original.pt": "1", "copy.pt": "1", "other.pt": "2"}.items():
        Path(name).write_text(weights)
    check_outputs(["copy.pt"], originals=[Path("original.pt")])
    for name in ("original.pt", "other.pt"):
        with pytest.raises(ak.AnchorkitError, match="may hold trained weights"):
            check_outputs([name], originals=[Path("original.pt")])


def test_two_outputs_need_two_files():
    with pytest.raises(ak.AnchorkitError, match="two outputs"):
        check_outputs(["a.csv", "sub/../a.csv"])


def test_a_file_that_the_command_has_read_is_an_input():
    ak.save_recipe(ak.preset("yolov5"), "base.yaml")
    with recording_reads():
        read_text("base.yaml")
        with pytest.raises(ak.AnchorkitError, match="also an input"):
            write_output("base.yaml", "other")


@pytest.mark.parametrize("name", ["run/recipe.yaml", "run/best.safetensors", "run/Metrics.CSV", "link"])
def test_a_runs_files_are_protected_even_before_they_exist(name):
    shutil.copytree(RUN, "run")
    Path("link").symlink_to("run/recipe.yaml")
    with pytest.raises(ak.AnchorkitError, match="belongs to the run"):
        ak.save_recipe(ak.preset("yolov5"), name)
    ak.save_recipe(ak.preset("yolov5"), "run/other.yaml")


def test_a_folder_is_refilled_only_by_the_command_that_filled_it():
    OutputFolder("out", "predict").write("a/b.txt", "first")
    with Path("out/.anchorkit-files").open("a") as journal:
        journal.write('\n["predict", "cut sh')
    for content in ("second", "third"):
        OutputFolder("out", "predict").write("a/b.txt", content)
    with pytest.raises(ak.AnchorkitError, match="not the file that demo wrote"):
        OutputFolder("out", "demo").write("a/b.txt", "fourth")
    assert Path("out/a/b.txt").read_text() == "third"


def fill(folder):
    with new_folder(Path(folder)) as draft:
        for name in ("images/a.jpg", "labels/a.txt"):
            (draft / name).parent.mkdir()
            (draft / name).write_text(name)


def test_a_new_folder_can_be_filled_again_after_an_interruption_at_its_last_step(monkeypatch):
    rename = Path.rename

    def interrupted(source, target):
        rename(source, target)
        shutil.copytree("out", "killed")  # what a killed process would have left
        raise KeyboardInterrupt

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(Path, "rename", interrupted)
        fill("out")
    assert not Path("out").exists()

    shutil.copytree("killed", "edited")
    [moved] = Path("edited").glob("[!.]*/a.*")
    moved.write_text("the user's own")
    with pytest.raises(ak.AnchorkitError, match="not an empty folder"):
        fill("edited")
    assert moved.read_text() == "the user's own"

    fill("killed")
    assert [name for name in names_in("killed") if name[0] != "."] == [
        *("images", "images/a.jpg", "labels", "labels/a.txt")
    ]
