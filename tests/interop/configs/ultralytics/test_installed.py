import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_a_first_import_keeps_stdout_clean_and_leaves_ultralytics_logging_there(tmp_path):
    pytest.importorskip("ultralytics")
    script = """
from anchorkit.interop.configs.ultralytics.installed import import_tasks
import_tasks().LOGGER.info("later")
"""
    fresh = os.environ | {"YOLO_CONFIG_DIR": str(tmp_path), "YOLO_VERBOSE": "true"}
    result = subprocess.run([sys.executable, "-c", script], env=fresh, capture_output=True, check=True)
    assert result.stdout.split() == [b"later"] and b"Settings" in result.stderr
