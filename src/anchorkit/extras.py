"""The check for the `train` extra. Its packages are imported where they are used, after this check."""

from importlib.util import find_spec

from anchorkit.errors import AnchorkitError

_PACKAGES = ("timm", "safetensors")


def require_extra(*others: str) -> None:
    """Say what to install, if a package of the extra or one of `others` is absent."""
    if missing := [name for name in (*_PACKAGES, *others) if find_spec(name) is None]:
        raise AnchorkitError(
            f"This needs the train extra ({', '.join(missing)} not found). "
            'In anchorkit\'s source folder, run: pip install ".[train]"'
        )
