"""Which settings apply where a request and the run differ."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from llm_envs.policies.protocol import Sampling
from llm_envs.serving.protocol import Cause, ChatRequest, Refusal

_log = logging.getLogger(__name__)


@dataclass
class Rules:
    """How requests are treated, in all the episodes of a run."""

    agent_sampling: bool = False
    ignore_fields: Collection[str] = ()
    _reported: set[str] = field(default_factory=set)

    def template_options(self, request: ChatRequest, own: Mapping[str, Any]) -> dict[str, Any]:
        """The request's, less those that the run has set itself."""
        for name in own.keys() & request.template_options.keys():
            self._report(name, request.template_options[name], own[name])
        return {name: value for name, value in request.template_options.items() if name not in own}

    def sampling_changes(self, request: ChatRequest, own: Sampling | None) -> dict[str, Any]:
        """Where the request's sampling settings are to differ from the run's ``own``."""
        changes = {}
        for name, value in request.sampling.items():
            if not self.agent_sampling:
                self._report(name, value, getattr(own, name, "its own"))
            elif name != "seed" and value != getattr(own, name, None):
                changes[name] = value
        if request.stop:
            changes["stop"] = (*(own.stop if own else ()), *request.stop)
        if changes and own is None:
            name = next(iter(changes))
            raise Refusal(Cause.UNSUPPORTED, f"The policy has no sampling settings to set '{name}' in.", name)
        return changes

    def _report(self, name: str, asked: Any, used: Any) -> None:
        """Say once that the run's setting was used in place of an agent's."""
        if asked != used and name not in self._reported:
            self._reported.add(name)
            _log.warning("An agent asks for %s=%s, but the run's own setting is used: %s.", name, asked, used)
