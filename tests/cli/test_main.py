import os
import subprocess
import sys
import warnings

import pytest
from support.commands import run

import anchorkit as ak

COMMANDS = ["demo", "show", "audit", "fit", "export", "train", "eval", "predict", "check"]


@pytest.mark.slow
def test_help_lists_the_commands_and_does_not_import_torch():
    script = f"""
import sys
from anchorkit.cli import main
assert not any(main([*command, "--help"]) for command in [[], *([name] for name in {COMMANDS})])
assert not {{"torch", "numba", "matplotlib"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(f"anchorkit {name}" in done.stdout for name in COMMANDS)


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly():
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run([sys.executable, "-m", "anchorkit", "show"], stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")


def test_version():
    assert run("--version").out.strip() == ak.__version__


def test_the_commands_modules_do_not_shadow_the_functions():
    run("audit", "--help"), run("fit", "--help")
    assert (ak.audit.__name__, ak.fit.__name__) == ("audit", "fit")


@pytest.mark.parametrize(
    "arguments", [["adit"], ["audit"], ["show", "--nope"], ["export", "yolov5", "--to", "x"]]
)
def test_misuse_is_one_line(arguments):
    result = run(*arguments)
    assert result.code == 2 and "--help" in result.error


@pytest.mark.parametrize(
    ("fault", "code", "line"),
    [
        (ak.AnchorkitError("[/red]\x1b\nbad"), 1, r"error: [/red]\x1b\nbad"),
        (PermissionError(13, "Permission denied", "a.json"), 1, "error: a.json: Permission denied."),
        (KeyboardInterrupt(), 130, "Interrupted."),
    ],
)
def test_faults_and_warnings_become_single_lines(monkeypatch, fault, code, line):
    def fail(*_):
        warnings.warn("mind\nthis", stacklevel=1)
        raise fault

    monkeypatch.setattr("anchorkit.cli.show.open_recipe", fail)
    assert run("show") == (code, "", f"warning: mind\\nthis\n{line}\n")
