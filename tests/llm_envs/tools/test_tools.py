import asyncio
import enum
import json
import subprocess
import sys
import threading
from fractions import Fraction
from typing import Literal, Optional

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_data import parse_reply
from llm_data.chat.messages import copy_messages, tool_call
from llm_envs.threads import calling
from llm_envs.tools import Toolbox, calculator


def book(seats: list[int], cabin: Literal["economy", "first"] = "economy", note: str | None = None) -> dict:
    """Book seats.

    Args:
        seats: Their numbers.
        cabin: Where.
        note: Anything else.
    """
    return {"first": seats[0], "cabin": cabin, "note": note}


def run(toolbox, *calls):
    return [message["content"] for message in asyncio.run(toolbox.run([tool_call(*call) for call in calls]))]


@pytest.mark.parametrize(
    ("name", "arguments", "answer"),
    [
        ("book", {"seats": [3], "note": None}, '{"first": 3, "cabin": "economy", "note": null}'),
        ("book", {"seats": [3], "note": "é\udc80"}, r'"note": "é\udc80"'),
        ("book", {"seats": []}, "Error: IndexError: list index out of range"),
        ("book", {}, "Error: book needs the argument 'seats'."),
        ("book", {"seats": [1], "x": 1}, "no argument 'x'. It takes: seats, cabin, note."),
        ("book", {"seats": ["1"]}, "'seats' must fit"),
        ("book", {"seats": [True]}, "'seats' must fit"),
        ("book", {"seats": [1], "cabin": "roof"}, "'cabin' must fit"),
        ("book", '{"seats":', "cut off or malformed"),
        ("cook", {}, "no tool named 'cook'. The tools are: book."),
    ],
)
def test_every_call_gets_a_message(name, arguments, answer):
    assert answer in run(Toolbox([book]), (name, arguments))[0]


def test_arguments_in_tags_arrive_with_the_types_of_their_hints():
    def send(
        code: Optional[str],  # noqa: UP045
        zone: Literal["1", "2"] | None,
        either: Literal["7"] | list[str],
        level: Literal["auto"] | int,
        note: str | None,
    ):
        """Send a parcel.

        Args:
            code: Where.
            zone: How far.
            either: Which.
            level: How fast.
            note: Anything else.
        """
        return [code, zone, either, level, note]

    toolbox, written = Toolbox([send]), {"code": 75001, "zone": 2, "either": 7, "level": 3, "note": None}
    tags = "".join(f"<parameter={key}>{value}</parameter>" for key, value in written.items())
    calls = parse_reply(f"<function=send>{tags}</function>", toolbox.schemas)["tool_calls"]
    # transformers 5.17 leaves "auto" out of the schema, which then allows any string.
    level = 3 if "anyOf" in toolbox.schemas[0]["function"]["parameters"]["properties"]["level"] else "3"
    assert json.loads(asyncio.run(toolbox.run(calls))[0]["content"]) == ["75001", "2", "7", level, None]


def test_a_bare_list_is_an_array_in_a_method_too():
    class Shop:
        def total(self, prices: list, sizes: tuple | None = None):
            """Add up prices.

            Args:
                prices: Of each item.
                sizes: Unused.
            """
            return sum(prices)

    toolbox = Toolbox([Shop().total])
    properties = toolbox.schemas[0]["function"]["parameters"]["properties"]
    assert {name: part["type"] for name, part in properties.items()} == {"prices": "array", "sizes": "array"}
    assert run(toolbox, ("total", {"prices": [1, 2]})) == ["3"]


def test_an_enum_arrives_as_its_member():
    Unit = enum.Enum("Unit", {"CELSIUS": "c", "KELVIN": "k"})

    def convert(source: Unit, targets: list[Unit] | None):
        """Convert a temperature.

        Args:
            source: From what.
            targets: To what.
        """
        return [unit.name for unit in (source, *targets)]

    assert run(Toolbox([convert]), ("convert", {"source": "c", "targets": ["k"]})) == [
        '["CELSIUS", "KELVIN"]'
    ]


def returning(result):
    def tool():
        """Give the result."""
        return result

    return Toolbox([tool])


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"n": np.int64(3), "all": np.arange(2000)}, json.dumps({"n": 3, "all": list(range(2000))})),
        ([{"type": "text", "text": "one "}, {"type": "text", "text": "two"}], "one two"),
        ({"type": "audio", "seconds": 3}, '{"type": "audio", "seconds": 3}'),
        (["a", "b"], '["a", "b"]'),
        ([], "[]"),
        (True, "true"),
    ],
)
def test_a_result_is_written_as_in_a_tool_message(result, text):
    [message] = copy_messages([{"role": "tool", "content": result}])
    assert run(returning(result), ("tool", {})) == [text] == [message["content"]]


@pytest.mark.parametrize("kind", ["audio", "input_audio", "video"])
@pytest.mark.parametrize("wrap", [lambda part: part, lambda part: ["Here", part], lambda part: {"a": [part]}])
def test_a_recording_is_never_written_as_text(kind, wrap):
    result = wrap({"type": kind, "data": "UklGRg=="})
    with pytest.raises(TypeError, match=kind):
        run(returning(result), ("tool", {}))
    with pytest.raises(TypeError, match=kind):
        copy_messages([{"role": "tool", "content": result}])


def test_results_are_capped_and_carry_their_calls_id():
    call = tool_call("book", {"seats": [1], "note": "x" * 100}) | {"id": "abc"}
    [message] = asyncio.run(Toolbox([book], max_chars=10).run([call]))
    content = '{"first": \n[134 more characters were cut]'
    assert message == {"role": "tool", "name": "book", "tool_call_id": "abc", "content": content}


def test_calls_run_at_once_and_overruns_are_reported():
    meeting, release = threading.Barrier(2), threading.Event()

    def meet():
        """Wait for the other call."""
        return meeting.wait() >= 0

    def block():
        """Hold a thread."""
        release.wait()

    async def sleep():
        """Hold a task."""
        await asyncio.sleep(60)

    assert run(Toolbox([meet]), ("meet", {}), ("meet", {})) == ["true", "true"]
    late = run(Toolbox([block, sleep], timeout=0.05), ("block", {}), ("sleep", {}))
    release.set()
    assert late == [f"Error: {name} did not finish in 0.05 seconds." for name in ("block", "sleep")]


def test_a_hung_call_does_not_keep_the_program_from_exiting():
    program = (
        f"import asyncio, runpy, time; call = runpy.run_path({calling.__file__!r})['call']\n"
        "try: asyncio.run(asyncio.wait_for(call(time.sleep, 600), 0.1))\n"
        "except TimeoutError: print('late')"
    )
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60) == b"late\n"


def test_a_bad_tool_is_refused_at_once():
    with pytest.raises(ValueError, match="<lambda> needs type hints, and a docstring"):
        Toolbox([lambda x: x])
    with pytest.raises(ValueError, match="Two tools are named 'book'"):
        Toolbox([book, book])


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("0.1 + 0.2", "0.3"),
        ("8 / (3 - 8 / 3)", "24"),
        (" 1,200 \u00d7 2^3", "9600"),
        ("-7 // 2 % 3", "2"),
        ("9 ** 0.5", "3"),
    ],
)
def test_calculator(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    "expression",
    [
        "abs(-1)",
        "x",
        "'a' * 3",
        "True + 1",
        "9**9**9",
        "1/0",
        "(-1) ** 0.5",
        "1 << 99",
        "1e999",
        "",
        "1\0",
        "(" * 400,
        "-" * 499 + "x",
        "1+" * 300 + "1",
    ],
    ids=lambda expression: ascii(expression[:20]),
)
def test_calculator_refuses_all_but_bounded_arithmetic(expression):
    with pytest.raises(ValueError, match=r"\w+"):
        calculator(expression)


@given(st.integers(-99, 99), st.integers(1, 99), st.integers(1, 99))
def test_calculator_agrees_with_fractions(a, b, c):
    assert float(calculator(f"({a} - {b}) * {c} / {b}")) == pytest.approx(float(Fraction((a - b) * c, b)))


@pytest.mark.parametrize("kind", [asyncio.CancelledError, GeneratorExit, StopIteration, SystemExit])
def test_whatever_a_sync_tool_raises_is_its_answer(kind):
    def leave():
        """Raise."""
        raise kind

    assert run(Toolbox([leave], timeout=5), ("leave", {})) == [f"Error: RuntimeError: raised {kind()!r}"]
