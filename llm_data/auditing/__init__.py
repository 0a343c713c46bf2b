"""Find silent faults in rollouts, from any library."""

from llm_data.auditing.checks import audit
from llm_data.auditing.report import AuditReport, Finding

__all__ = ["AuditReport", "Finding", "audit"]
