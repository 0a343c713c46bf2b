"""A pytest plugin that compares benchmarks with a git revision: ``pytest --benchmark-against REF``.

Its interface is the command line. ``gate`` is the place to start reading.

PYTEST_DONT_REWRITE: workers import this package before pytest starts, and pytest would warn of that.
"""

__all__: list[str] = []
