import gzip
import os
import stat

import pytest

from anchorkit import files
from anchorkit.errors import AnchorkitError
from anchorkit.files import (
    YamlLoader,
    check_output,
    load_yaml,
    read_bytes,
    read_text,
    write_atomically,
)
from anchorkit.limits import MAX_CONFIG_BYTES, MAX_DATASET_BYTES, MAX_YAML_DEPTH, MAX_YAML_NODES
from anchorkit.outputs import new_folder


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_reads_up_to_the_limit_and_no_further(file, pack):
    content = b"0123456789" * 10_000
    assert read_bytes(file(pack(content)), 100_000) == content
    with pytest.raises(AnchorkitError, match="limit"):
        read_bytes(file(pack(content)), 99_999)


def test_an_oversized_file_is_refused_unread(file):
    os.truncate(path := file(""), MAX_DATASET_BYTES + 1)
    with pytest.raises(AnchorkitError, match="limit of 4096 MiB"):
        read_bytes(path, MAX_DATASET_BYTES)


def test_a_gzip_bomb_is_refused_long_before_the_size_limit(file):
    with pytest.raises(AnchorkitError, match="200 times its size"):
        read_bytes(file(gzip.compress(bytes(2**22)) * 256), MAX_DATASET_BYTES)


@pytest.mark.parametrize("content", [gzip.compress(b"abc" * 99, mtime=0)[:-9], b"\x1f\x8b nonsense here"])
def test_damaged_gzip(file, content):
    with pytest.raises(AnchorkitError, match="damaged"):
        read_bytes(file(content), 1000)


@pytest.mark.parametrize("name", ["absent", "."])
def test_os_errors_are_ours(tmp_path, name):
    with pytest.raises(AnchorkitError, match="cannot be read"):
        read_bytes(tmp_path / name, 10**6)


def test_text_is_utf8_with_or_without_a_bom(file):
    assert read_text(file("\ufeff细胞")) == read_text(file("细胞")) == "细胞"
    with pytest.raises(AnchorkitError, match="line 2: not UTF-8"):
        read_text(file("a\nré".encode("latin-1")))


def test_yaml_numbers_aliases_and_merges(file):
    loaded = load_yaml(file("a: &a {x: 1e-3, y: 1.5E3}\r\nb: {<<: *a, x: 2}\r\nc: [1e3x, '1e3']"))
    assert loaded == {"a": {"x": 0.001, "y": 1500.0}, "b": {"x": 2, "y": 1500.0}, "c": ["1e3x", "1e3"]}


def test_yaml_numbers_are_neither_octal_nor_base_60(file):
    assert load_yaml(file("[0100, 0900, -010, 0x10, 1:2, 1:2.5]")) == [100, 900, -10, 16, "1:2", "1:2.5"]


def test_yaml_may_nest_up_to_the_limit(file):
    text = "[" * MAX_YAML_DEPTH + "]" * MAX_YAML_DEPTH
    assert str(load_yaml(file(text))) == text


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
BAD_YAML = {
    "line 3: the key 'a' is given twice": "a: 1\nb: 2\na: 3",
    "nested deeper": "[" * (MAX_YAML_DEPTH + 1) + "]" * (MAX_YAML_DEPTH + 1),
    "values, with aliases expanded": LAUGHS,
    "over the limit of 200,000 values": "[" + "1," * MAX_YAML_NODES + "]",
    "line 1: over the limit": "a: &a [*a]",
    "line 2: .*python/name": "a: 1\nb: !!python/name:math.pi",
    "line 1: not a valid timestamp": "a: 2024-13-45",
    "line 2: holds a control character": "a: 1\nb: \x00",
    "single document": "a: 1\n---\nb: 2",
    "limit of 1 MiB": "#" * (MAX_CONFIG_BYTES + 1),
}


@pytest.mark.parametrize("message", BAD_YAML)
def test_bad_yaml_gets_one_line(file, message):
    with pytest.raises(AnchorkitError, match=f"input.*{message}") as refusal:
        load_yaml(file(BAD_YAML[message]))
    assert "\n" not in str(refusal.value)


def test_a_new_folder_is_filled_whole_or_not_at_all(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / "out") as draft:
        (draft / "half").write_text("")
        raise KeyboardInterrupt
    with new_folder(tmp_path / "out") as draft:
        (draft / "whole").write_text("")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["whole"]


def test_a_subclass_adds_a_tag_for_itself_alone(file):
    class Loader(YamlLoader):
        pass

    Loader.add_constructor("!twice", lambda loader, node: 2 * loader.construct_scalar(node))
    assert load_yaml(file("a: !twice ab"), Loader) == {"a": "abab"}
    with pytest.raises(AnchorkitError, match="!twice"):
        load_yaml(file("a: !twice ab"))


def test_writing_makes_folders_and_gives_ordinary_permissions(tmp_path, file):
    path = tmp_path / "new" / "deep" / "out.txt"
    write_atomically(path, "细胞\n")
    assert path.read_bytes() == "细胞\n".encode()
    assert path.stat().st_mode == file("").stat().st_mode
    path.chmod(0o600)
    write_atomically(path, b"again")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"again", 0o600)


def test_a_write_clears_the_drafts_that_were_abandoned(tmp_path):
    old, live = tmp_path / ".anchorkit-01.tmp", tmp_path / ".anchorkit-02.tmp"
    old.touch()
    live.touch()
    os.utime(old, (0, 0))
    write_atomically(tmp_path / "a.txt", "text")
    assert (old.exists(), live.exists()) == (False, True)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, file, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(files.os, "fsync", disk_full)
    with pytest.raises(AnchorkitError, match="No space left"):
        write_atomically(path := file("old"), "new")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_an_input_is_never_overwritten_under_any_name(tmp_path, file):
    source = file("precious")
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    for name in ("input", "soft", "hard", "absent/../input"):
        with pytest.raises(AnchorkitError, match="also an input"):
            write_atomically(tmp_path / name, "new", inputs=[tmp_path / "gone", source])
    assert source.read_text() == "precious"


def test_impossible_outputs_are_refused_in_advance(tmp_path, file):
    with pytest.raises(AnchorkitError, match="is a folder"):
        check_output(tmp_path)
    with pytest.raises(AnchorkitError, match="not a writable folder"):
        check_output(file("") / "out.txt")
