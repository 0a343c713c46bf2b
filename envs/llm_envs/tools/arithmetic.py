"""Arithmetic on text that a model wrote. The text is parsed and never run, and every size is bounded."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_MOST_CHARS = 500
_MOST_BITS = 4096
_SIGNS = str.maketrans(
    {"\N{MULTIPLICATION SIGN}": "*", "\N{DIVISION SIGN}": "/", "\N{MINUS SIGN}": "-", "^": "**"}
)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, brackets and the operators + - * / // % **, such as (3 + 4) * 2.5
    """
    value = evaluate(parse(expression))
    return str(round(value)) if value.denominator == 1 or abs(value) > 1e12 else f"{float(value):.12g}"


def parse(expression: str) -> ast.expr:
    if len(expression) > _MOST_CHARS:
        raise ValueError(f"the expression is longer than {_MOST_CHARS} characters")
    without_commas = re.sub(r"(?<=\d),(?=\d{3}\b)", "", expression)
    try:
        return ast.parse(without_commas.translate(_SIGNS).strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{expression!r} is not an arithmetic expression") from None


def evaluate(node: ast.expr) -> Fraction:
    """The exact value, so that 0.1 + 0.2 is 0.3 and 8 / (3 - 8 / 3) is 24."""
    match node:
        case ast.Constant(value) if type(value) in (int, float):
            return Fraction(str(value))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return Fraction(_OPERATORS[type(sign)](evaluate(operand)))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _apply(sign, evaluate(left), evaluate(right))
    raise ValueError(f"only numbers and + - * / // % ** are allowed, not {ast.unparse(node)!r}")


def _apply(sign: ast.operator, left: Fraction, right: Fraction) -> Fraction:
    bits = max(left.numerator.bit_length(), left.denominator.bit_length())
    if bits * (abs(right) if isinstance(sign, ast.Pow) and bits > 1 else 1) > _MOST_BITS:
        raise ValueError("the result is too large")
    try:
        return Fraction(_OPERATORS[type(sign)](left, right))
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    except (TypeError, OverflowError):
        raise ValueError("the result is not a real number of a usable size") from None
