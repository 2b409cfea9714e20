"""Checks that the `train` extra is installed. Its packages are imported only after this check."""

from importlib.util import find_spec

from anchorkit.errors import AnchorkitError


def require_extra(*others: str) -> None:
    """Say what to install if anchorkit's own networks cannot be built, or one of `others` is absent."""
    require_packages("timm", "safetensors", *others)


def require_packages(*names: str) -> None:
    """Say what to install if one of these packages of the extra is absent."""
    if missing := [name for name in names if find_spec(name) is None]:
        raise AnchorkitError(
            f"This needs the train extra ({', '.join(missing)} not found). "
            'In anchorkit\'s source folder, run: pip install ".[train]"'
        )
