"""The process behind ``MathAnswer``: a JSON line of [reference, answer] in, and true, false or null out."""

import json
import logging
import signal
import sys

# If the parent dies while an answer is being worked out, this ends the child too.
_ORPHAN_SECONDS = 600


def main() -> None:
    from math_verify import parse, verify

    def compare(right: str, answer: str) -> bool | None:
        is_bare = not any(sign in right for sign in ("\\boxed", "\\(", "\\[")) and right.count("$") < 2
        expected = parse(f"${right}$" if is_bare else right, parsing_timeout=None)
        if not expected:
            return None
        return bool(verify(expected, parse(answer, parsing_timeout=None), timeout_seconds=None))

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    logging.disable()  # it warns that its own timeouts are off
    compare("1", "$\\frac{2}{2}$")  # the first call builds the grammar, which no answer should be timed on
    print("true", flush=True)
    for line in sys.stdin:
        signal.alarm(_ORPHAN_SECONDS)
        print(json.dumps(compare(*json.loads(line))), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    main()
