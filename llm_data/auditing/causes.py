"""The gap between sampler and trainer, split by cause.

The total is the mean gap to a trainer that uses its own weights and experts, and the full softmax at
temperature 1. The causes are then replayed one after another, each on top of those before. A cause's share is
the part of the total that replaying it removes, so the shares add up to 1. Where causes interact, the shares
depend on that order.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from llm_data.auditing.arrays import AuditArrays
from llm_data.auditing.faults import CHANGES
from llm_data.auditing.fitting import Setting, predict
from llm_data.auditing.gaps import Replay, logits_at, model_log_probs
from llm_data.auditing.report import Cause, GapSplit
from llm_data.kernels.arrays import Array
from llm_data.models.parts import ModelParts
from llm_data.models.probe import route_sites_of
from llm_data.models.swapping import evaluating

ROWS = 64
_PLACES_AT_ONCE = 256
_FITTED = {"wrong_temperature": "temperature", "top_k_log_probs": "top_k", "top_p_log_probs": "top_p"}
_OTHER_FAULTS = ("retokenized_text", "first_log_prob_zero", "zero_filled_log_probs")


@dataclass(frozen=True)
class Compared:
    """What the audit has found against the model so far. All but ``version`` are [T]."""

    expected: Array
    """The model's log-probs, with all that the batch recorded replayed."""
    usable: Array
    """The tokens that have a log-prob to compare, of any version and any truncation."""
    judged: Array
    """Those of them on which a setting was fitted."""
    version: int


def split_gap(
    arrays: AuditArrays, model: Any, compared: Compared, older: Mapping[int, Any]
) -> GapSplit | None:
    """The split over at most ``ROWS`` rows spread through the batch, or None if no token can be compared."""
    rows = np.unique(arrays.row[compared.usable])
    if not len(rows):
        return None
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), ROWS)).round().astype(int)]
    taken = compared.usable & np.isin(arrays.row, rows)
    settings, fitted = _settings(arrays, compared.judged)
    replays = _Replays(arrays, model, compared.expected, taken, settings)
    temperature = settings["temperature"]
    steps = [
        Replay(np.ones_like(temperature), support=False, routes=False),
        Replay(temperature, support=False, routes=False),
        Replay(temperature, routes=False),
        Replay(temperature),
    ]
    errors = [replays.errors(step) for step in steps]
    names = ("temperature", "truncation", "routes")
    sums = {name: errors[at].sum() - errors[at + 1].sum() for at, name in enumerate(names)}

    versions, left = arrays.batch.tokens.version.numpy()[taken], errors[-1].copy()
    shifted = (
        arrays.per_row(_flagged(arrays, ("shifted_log_probs",))) > 0
    )  # Whole rows, for the fill value at one end.
    other = (_flagged(arrays, _OTHER_FAULTS) | shifted[arrays.row])[taken]
    stale = ~other & (
        ((versions >= 0) & (versions != compared.version)) | _flagged(arrays, ("other_weights",))[taken]
    )
    for version in older.keys() & set(versions[stale].tolist()):
        own = stale & (versions == version)
        with evaluating(older[version]):
            left[own] = replays.errors_under(older[version], steps[-1], np.flatnonzero(taken)[own])
        stale &= ~own
    # Without their weights, stale tokens are taken to be as precise as the rest, and the excess is staleness.
    fresh = ~stale & ~other
    if stale.any():
        left[stale] = min(left[fresh].mean(), left[stale].mean()) if fresh.any() else 0
    sums |= {
        "stale_weights": (errors[-1] - left).sum(),
        "precision": left[~other].sum(),
        "other": left[other].sum(),
    }

    suffixes = {
        "temperature": "/fitted" if "temperature" in fitted else "",
        "truncation": "/unrecorded" if replays.truncated.any() else "",
        "precision": "/mixture" if not replays.has_routes and route_sites_of(ModelParts(model)) else "",
        "stale_weights": "" if fresh.any() else "/all",
    }
    whole, count = errors[0].sum(), int(taken.sum())
    causes = {
        name: Cause(
            share=float(total / whole) if whole else 0.0,
            gap=float(total / count),
            change=CHANGES[name + suffixes.get(name, "")],
        )
        for name, total in sums.items()
    }
    return GapSplit(gap=float(whole / count), token_count=count, causes=causes)


class _Replays:
    """The gaps of the ``taken`` tokens under each replay. One that changes nothing costs no pass."""

    def __init__(
        self, arrays: AuditArrays, model: Any, expected: Array, taken: Array, settings: dict[str, Array]
    ) -> None:
        self._arrays, self._model, self._settings = arrays, model, settings
        self._places = np.flatnonzero(taken)
        self._rows = np.unique(arrays.row[taken])
        routes = arrays.batch.tokens.routes
        self.has_routes = routes is not None and bool((routes >= 0).any())
        self._has_support = bool(arrays.has_support[taken].any())
        is_cut = (settings["top_k"] > 0) | (settings["top_p"] < 1)
        self.truncated: Array = taken & is_cut[arrays.row] & ~arrays.has_support
        """[T]: the tokens whose log-probs reflect top-k or top-p, and that have no kept set."""
        self._scored = {self._key(Replay(arrays.log_prob_temperature)): expected[self._places]}
        self._own_gains: Array | None = None

    def errors_under(self, model: Any, replay: Replay, places: Array) -> Array:
        """The gaps at ``places`` under another version of the model."""
        values = self._score(model, replay, places) + self._truncation_gains(model, places)
        return self._distance(values, places)

    def errors(self, replay: Replay) -> Array:
        """The gaps of all the taken tokens, under the audited model."""
        if (key := self._key(replay)) not in self._scored:
            self._scored[key] = self._score(self._model, replay, self._places)
        values = self._scored[key]
        if replay.support:
            if self._own_gains is None:
                self._own_gains = self._truncation_gains(self._model, self._places)
            values = values + self._own_gains
        return self._distance(values, self._places)

    def _distance(self, values: Array, places: Array) -> Array:
        distance: Array = np.abs(values - self._arrays.log_probs[places]).astype(float)
        return distance

    def _key(self, replay: Replay) -> tuple[bytes, bool, bool]:
        temperature = replay.temperature[self._rows].astype(np.float32).tobytes()
        return temperature, replay.support and self._has_support, replay.routes and self.has_routes

    def _score(self, model: Any, replay: Replay, places: Array) -> Array:
        rows = np.unique(self._arrays.row[places])
        values: Array = model_log_probs(self._arrays, model, rows, replay)[places]
        return values

    def _truncation_gains(self, model: Any, places: Array) -> Array:
        """How much top-k and top-p raise each log-prob, worked out from the logits. 0 where none applies."""
        arrays, raised = self._arrays, np.zeros(len(self.truncated), np.float32)
        cut = places[self.truncated[places]]
        for row in np.unique(arrays.row[cut]).tolist():
            setting = Setting(*(self._settings[name][row].item() for name in Setting._fields))
            own = cut[arrays.row[cut] == row]
            for chunk in np.split(own, np.flatnonzero(np.diff((own - own[0]) // _PLACES_AT_ONCE)) + 1):
                if (logits := logits_at(arrays, model, row, chunk)) is not None:
                    raised[chunk] = (
                        predict(logits, setting) - predict(logits, Setting(setting.temperature))
                    ).numpy()
        values: Array = raised[places]
        return values


def _settings(arrays: AuditArrays, judged: Array) -> tuple[dict[str, Array], set[str]]:
    """[B] The temperature, top-k and top-p of each row's log-probs, and which of the three were fitted."""
    settings = {name: arrays.column(f"log_prob_{name}").copy() for name in ("top_k", "top_p")}
    settings["temperature"] = arrays.log_prob_temperature.copy()
    is_judged = arrays.per_row(judged) > 0
    findings = [(_FITTED[found.fault], found) for found in arrays.findings if found.fault in _FITTED]
    for name, finding in findings:
        if len(finding.rows) >= 0.8 * is_judged.sum():  # Assume that unjudged rows had it too.
            settings[name][~is_judged] = finding.details[name]
        settings[name][finding.rows] = finding.details[name]
    return settings, {name for name, _ in findings}


def _flagged(arrays: AuditArrays, faults: tuple[str, ...]) -> Array:
    """[T]: the tokens of the findings of these kinds."""
    spans = [span for finding in arrays.findings if finding.fault in faults for span in finding.tokens]
    rows, starts, stops = np.array(spans, dtype=np.int64).reshape(-1, 3).T
    return arrays.cover(arrays.offsets[rows] + starts, arrays.offsets[rows] + stops)
