import pytest
from support.shapes import skip_plots


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    skip_plots(monkeypatch)
