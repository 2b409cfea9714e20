"""Reads mmengine's config files: assignments in Python syntax, merged over their `_base_` files."""

import ast
from pathlib import Path
from typing import Any

from anchorkit.errors import AnchorkitError
from anchorkit.files import read_text
from anchorkit.interop.configs.arithmetic import Arithmetic, parse, unsupported
from anchorkit.interop.configs.bases import Bases

_BASE = "_base_"
_DELETE = "_delete_"


class _Inherited(dict[Any, Any]):
    """Marks a mapping reached through `_base_`, whose `update` merges at every depth in mmengine."""


def read_python_config(path: Path) -> dict[str, Any]:
    """Return the config's variables, as `mmengine.Config.fromfile` would."""
    return _read(path, Bases(_BASE, path), Arithmetic())


def _read(path: Path, bases: Bases, arithmetic: Arithmetic) -> dict[str, Any]:
    text = read_text(path)
    try:
        statements = parse(text)
    except AnchorkitError as error:
        raise AnchorkitError(f"{path}, {error}") from None

    # The bases are known from the first line on, wherever the file names them.
    header: dict[str, Any] = {}
    _apply(list(filter(_names_bases, statements)), header, path, arithmetic)
    inherited: dict[str, Any] = {}
    for base in bases.of(path, header.get(_BASE)):
        variables = _read(base, bases, arithmetic)
        if repeated := [name for name in variables if name in inherited]:
            raise AnchorkitError(f"{path}: two of its bases set {repeated[0]!r}. Keep it in one of them.")
        inherited |= variables

    names = {_BASE: _copy(inherited, path, arithmetic, _Inherited)}
    _apply([statement for statement in statements if not _names_bases(statement)], names, path, arithmetic)
    own = _copy(names, path, arithmetic, dict)
    parent = own.pop(_BASE, None)
    if not isinstance(parent, dict):
        raise AnchorkitError(f"{path}: {_BASE} is changed after it is set. Set it once.")
    return _merged(own, parent)


def _names_bases(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name), *_]):
            return name == _BASE
    return False


def _copy(value: Any, path: Path, arithmetic: Arithmetic, mapping: type[dict[Any, Any]]) -> Any:
    try:
        return arithmetic.copy(value, mapping)
    except AnchorkitError as error:
        raise AnchorkitError(f"{path}: {error}") from None


def _apply(statements: list[ast.stmt], names: dict[str, Any], path: Path, arithmetic: Arithmetic) -> None:
    for statement in statements:
        where = f"{path}, line {statement.lineno}"
        try:
            _apply_one(statement, names, arithmetic)
        except AnchorkitError as error:
            raise AnchorkitError(f"{where}: {error}") from None
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise AnchorkitError(f"{where}: this fails with {error!r:.100}. Correct it.") from None


def _apply_one(statement: ast.stmt, names: dict[str, Any], arithmetic: Arithmetic) -> None:
    match statement:
        case ast.Assign(targets=targets, value=node):
            value = arithmetic.evaluate(node, names)
            for target in targets:
                _assign(target, value, names, arithmetic)
        case ast.Delete(targets=targets):
            for target in targets:
                owner, key = _place(target, names, arithmetic)
                del owner[key]
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=node, attr="update")) as call):
            _update(arithmetic.evaluate(node, names), arithmetic.copy(arithmetic.keywords(call, names)))
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=node, attr="pop"), args=[key_node])):
            del arithmetic.evaluate(node, names)[arithmetic.key(key_node, names)]
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=node, attr="append"), args=[item])):
            list.append(arithmetic.evaluate(node, names), arithmetic.evaluate(item, names))
        case ast.Expr(value=ast.Constant()):
            pass
        case ast.Import() | ast.ImportFrom():
            raise AnchorkitError(
                f"{ast.unparse(statement)[:60]!r} needs the file to run, and configs are never executed. "
                "Give detectron2's YAML or an mmdetection config with no imports, or build the model and "
                "call anchorkit.recipe_from_model."
            )
        case _:
            raise unsupported(statement)


def _assign(target: ast.expr, value: Any, names: dict[str, Any], arithmetic: Arithmetic) -> None:
    if isinstance(target, ast.Tuple):
        for inner, item in zip(target.elts, value, strict=True):
            _assign(inner, item, names, arithmetic)
    else:
        owner, key = _place(target, names, arithmetic)
        owner[key] = arithmetic.copy(value, _Inherited) if isinstance(owner, _Inherited) else value


def _place(target: ast.expr, names: dict[str, Any], arithmetic: Arithmetic) -> tuple[Any, str | int]:
    """Return the container and the key that an assignment's left side names."""
    match target:
        case ast.Name(id=name):
            return names, name
        case ast.Attribute(value=owner, attr=key):
            return arithmetic.evaluate(owner, names), key
        case ast.Subscript(value=owner, slice=index):
            return arithmetic.evaluate(owner, names), arithmetic.key(index, names)
    raise unsupported(target)


def _update(owner: Any, changes: dict[Any, Any]) -> None:
    for key, value in changes.items():
        if isinstance(owner, _Inherited) and isinstance(owner.get(key), dict) and isinstance(value, dict):
            _update(owner[key], value)
        else:
            owner[key] = value


def _merged(child: dict[str, Any], parent: dict[str, Any]) -> dict[str, Any]:
    merged = dict(parent)
    for key, value in child.items():
        if isinstance(value, dict):
            inherits = not value.pop(_DELETE, False) and isinstance(parent.get(key), dict)
            value = _merged(value, parent[key] if inherits else {})
        merged[key] = value
    return merged
