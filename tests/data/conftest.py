import json

import pytest
from PIL import Image


@pytest.fixture
def tree(tmp_path):
    """Write {path: content} under a folder and return it. A (height, width) is an image, a dict is JSON."""

    def write(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, tuple):
                Image.new("RGB", content[::-1]).save(path)
            else:
                content = json.dumps(content) if isinstance(content, dict | list) else content
                path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path

    return write


@pytest.fixture
def records():
    """Return a dataset's boxes as (image name, class name, xyxy)."""
    return lambda dataset: [
        (dataset.image_names[image], dataset.class_names[label], box)
        for image, label, box in zip(dataset.box_images, dataset.labels, dataset.boxes.tolist(), strict=True)
    ]


@pytest.fixture
def ultralytics(monkeypatch):
    """Ultralytics' data utilities, kept from going online."""
    utils = pytest.importorskip("ultralytics.data.utils")
    monkeypatch.setattr(utils, "check_font", lambda *_: None)
    return utils
