"""Reads the Python expressions found in configs by walking their syntax tree. Nothing is executed."""

import ast
import math
import operator
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from anchorkit.errors import AnchorkitError
from anchorkit.limits import MAX_ARITHMETIC_DEPTH, MAX_ARITHMETIC_NUMBER, MAX_ARITHMETIC_STEPS

Names = Mapping[str, Any]

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_SEQUENCES = list, tuple, str


def parse(text: str) -> list[ast.stmt]:
    """Return the statements of Python source. An error starts with its line."""
    try:
        with warnings.catch_warnings(action="ignore"):  # A Windows path is full of "invalid escapes".
            return ast.parse(text).body
    except SyntaxError as error:
        raise AnchorkitError(f"line {error.lineno or 1}: {error.msg}. Correct the Python there.") from None
    except (ValueError, RecursionError, MemoryError):
        raise AnchorkitError(
            "line 1: this is nested too deeply to parse, or is not text. Simplify it."
        ) from None


def unsupported(node: ast.AST) -> AnchorkitError:
    """Return the error for a piece of code that is more than arithmetic. It quotes the code."""
    try:
        code = ast.unparse(node).partition("\n")[0][:60]
    except (RecursionError, ValueError):
        code = type(node).__name__
    return AnchorkitError(
        f"{code!r} is more than plain values and arithmetic, and configs are never executed. "
        "Write the result out instead."
    )


class Arithmetic:
    """Evaluates expressions. Each instance has one budget of steps, which also bounds its memory."""

    def __init__(self) -> None:
        self._steps = self._depth = 0

    def read(self, text: str) -> Any:
        """Return the value of one expression that uses no variables."""
        match parse(text.strip()):
            case [ast.Expr(value=expression)]:
                return self.copy(self.evaluate(expression, {}))
            case [*_, statement]:
                raise unsupported(statement)
        raise AnchorkitError("the expression is empty. Write the values out.")

    def evaluate(self, node: ast.expr, names: Names) -> Any:
        """Return the value of an expression, in which `names` gives the variables."""
        self._spend(1)
        _check_depth(self._depth)
        self._depth += 1
        try:
            return self._value(node, names)
        except AnchorkitError:
            raise
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise AnchorkitError(f"an expression fails with {error!r:.100}. Correct it.") from None
        finally:
            self._depth -= 1

    def copy(self, value: Any, mapping: type[dict[Any, Any]] = dict, depth: int = 0) -> Any:
        """Return the value with nothing shared. Only such a copy is safe to walk, compare or print."""
        self._spend(1)
        _check_depth(depth)
        if isinstance(value, dict):
            return mapping({key: self.copy(item, mapping, depth + 1) for key, item in value.items()})
        if isinstance(value, list | tuple):
            return type(value)(self.copy(item, mapping, depth + 1) for item in value)
        return value

    def key(self, node: ast.expr, names: Names) -> str | int:
        """Return the value of an expression that must be a dict's key or a list's index."""
        key = self.evaluate(node, names)
        if not isinstance(key, str | int):
            raise AnchorkitError(
                f"a key or an index must be text or a whole number, not {type(key).__name__}."
            )
        return key

    def keywords(self, call: ast.Call, names: Names) -> dict[Any, Any]:
        """Return the mapping that the arguments of `dict(...)` or `.update(...)` make."""
        pairs = [(None, argument) for argument in call.args] + [
            (ast.Constant(keyword.arg) if keyword.arg else None, keyword.value) for keyword in call.keywords
        ]
        return self._mapping(pairs, names)

    def operate(self, operation: ast.operator, left: Any, right: Any) -> Any:
        """Return the result of a binary operator, unless it would be too large."""
        if type(operation) not in _OPERATORS:
            raise AnchorkitError(
                f"the operator {type(operation).__name__} is not read. Write the result out."
            )
        function = _OPERATORS[type(operation)]
        if function is operator.mul and isinstance(right, _SEQUENCES):
            left, right = right, left
        if function is operator.add and isinstance(left, _SEQUENCES):
            self._spend(len(left) + len(right))
            return left + right
        if function is operator.mul and isinstance(left, _SEQUENCES):
            self._spend(len(left) * max(int(_number(right)), 0))
            return left * right
        left, right = _number(left), _number(right)
        if (
            function is operator.pow
            and left
            and right * math.log(abs(left)) > math.log(MAX_ARITHMETIC_NUMBER)
        ):
            raise _too_large()
        return _number(function(left, right))

    def _value(self, node: ast.expr, names: Names) -> Any:
        match node:
            case ast.Constant(value=None | str() | float() as value):
                return value
            case ast.Constant(value=int() as value):
                return _number(value)
            case ast.Name(id=name):
                if name not in names:
                    raise AnchorkitError(
                        f"the name {name!r} has no value here. Define it, or put it in quotes."
                    )
                return names[name]
            case ast.List(elts=items):
                return self._items(items, names)
            case ast.Tuple(elts=items):
                return tuple(self._items(items, names))
            case ast.Dict(keys=keys, values=values):
                return self._mapping(list(zip(keys, values, strict=True)), names)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                return _number(self.evaluate(operand, names)) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(left=left, op=operation, right=right):
                return self.operate(operation, self.evaluate(left, names), self.evaluate(right, names))
            case ast.ListComp(elt=item, generators=loops) | ast.GeneratorExp(elt=item, generators=loops):
                _check_depth(self._depth + len(loops))
                return [self.evaluate(item, scope) for scope in self._scopes(loops, names)]
            case ast.Subscript(value=owner, slice=ast.Slice(lower=start, upper=stop, step=step)):
                bounds = (None if bound is None else self.key(bound, names) for bound in (start, stop, step))
                return self._sequence(owner, names)[slice(*bounds)]
            case ast.Subscript(value=owner, slice=index):
                return self.evaluate(owner, names)[self.key(index, names)]
            case ast.Attribute(value=owner, attr=key) if isinstance(
                found := self.evaluate(owner, names), dict
            ):
                return found[key]
            case ast.Set(elts=[ast.Set(elts=[inner])]):  # mmdetection's {{_base_.name}}
                return self.copy(self.evaluate(inner, names))
            case ast.JoinedStr(values=pieces):
                return "".join(self._text(piece, names) for piece in pieces)
            case ast.Call(func=ast.Name(id=name)):
                return self._call(name, node, names)
        raise unsupported(node)

    def _call(self, name: str, call: ast.Call, names: Names) -> Any:
        match name, call.args, call.keywords:
            case "dict", _, _:
                return self.keywords(call, names)
            case "list" | "tuple", [argument], []:
                return (list if name == "list" else tuple)(self._sequence(argument, names))
            case "len", [argument], []:
                return len(self.evaluate(argument, names))
            case "range", arguments, []:
                numbers = range(*self._items(arguments, names))
                self._spend(len(numbers))
                return list(numbers)
            case "int" | "float" | "round", [argument], []:
                convert: Any = {"int": int, "float": float, "round": round}[name]
                return convert(_number(self.evaluate(argument, names)))
        raise unsupported(call)

    def _items(self, nodes: list[ast.expr], names: Names) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self._sequence(node.value, names)
            else:
                items.append(self.evaluate(node, names))
        return items

    def _mapping(self, pairs: list[tuple[Any, ast.expr]], names: Names) -> dict[Any, Any]:
        """Return the dict of these key and value expressions. A pair with no key unpacks a mapping."""
        mapping: dict[Any, Any] = {}
        for key, node in pairs:
            value = self.evaluate(node, names)
            entries = {**value} if key is None else {self.key(key, names): value}
            self._spend(len(entries))
            mapping |= entries
        return mapping

    def _sequence(self, node: ast.expr, names: Names) -> Any:
        sequence = self.evaluate(node, names)
        self._spend(len(sequence))
        return sequence

    def _scopes(self, loops: list[ast.comprehension], names: Names) -> Iterator[Names]:
        """Yield the variables of each turn of a comprehension's loops."""
        if not loops:
            yield names
            return
        loop = loops[0]
        if loop.ifs or loop.is_async or not isinstance(loop.target, ast.Name):
            raise unsupported(loop)
        for item in self._sequence(loop.iter, names):
            yield from self._scopes(loops[1:], ChainMap({loop.target.id: item}, names))  # type: ignore[arg-type]

    def _text(self, piece: ast.expr, names: Names) -> str:
        match piece:
            case ast.Constant(value=value):
                pass
            case ast.FormattedValue(value=inner, conversion=-1, format_spec=None):
                value = self.evaluate(inner, names)
            case _:
                raise unsupported(piece)
        text = value if isinstance(value, str) else str(_number(value))
        self._spend(len(text))
        return text

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_ARITHMETIC_STEPS:
            raise AnchorkitError(
                f"this is past the limit of {MAX_ARITHMETIC_STEPS:,} steps and values. Make it smaller."
            )


def _number(value: Any) -> int | float:
    if not isinstance(value, int | float):
        raise AnchorkitError(f"arithmetic needs a real number, not {type(value).__name__}. Correct it.")
    if not abs(value) <= MAX_ARITHMETIC_NUMBER:
        raise _too_large()
    return value


def _too_large() -> AnchorkitError:
    return AnchorkitError(f"a number is past the limit of {MAX_ARITHMETIC_NUMBER:g}. Make it smaller.")


def _check_depth(depth: int) -> None:
    if depth > MAX_ARITHMETIC_DEPTH:
        raise AnchorkitError(f"this is nested past the limit of {MAX_ARITHMETIC_DEPTH} levels. Simplify it.")
