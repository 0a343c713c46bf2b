"""``llm-replay audit``: find silent faults in rollouts."""

import argparse
import json
from dataclasses import replace

from llm_data.auditing.checks import audit
from llm_data.auditing.report import AuditReport, Finding
from llm_replay.cli import inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if there is no finding, 1 if there is one, and 2 if it could not run."
    inputs.add_input_arguments(parser)
    inputs.add_model_arguments(parser)
    add = parser.add_argument
    add("--last", type=inputs.positive, metavar="ROWS", help="audit only this many of the newest rows")
    add("--policy-version", type=int, metavar="N", help="the model's version (default: the rows' newest)")
    add("--max-lag", type=int, metavar="N", help="make it a finding when a token lags by more versions")
    add("--noise", type=float, help="the mean gap that sound sampling leaves (default: bfloat16's)")
    add("--strict", action="store_true", help="exit with 1 on a remark too")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    tokenizer = inputs.load_tokenizer(args)
    with inputs.open_rollouts(args.path, tokenizer) as source:
        if not len(source):  # passing would tell a CI job that rollouts which were never written are sound
            raise ValueError(f"{args.path} holds no rows to audit")
        first = max(len(source) - args.last, 0) if args.last else 0
        batch = source[first:]
    model = inputs.load_model(args)
    report = audit(
        batch, model, tokenizer, version=args.policy_version, max_lag=args.max_lag, noise=args.noise
    )
    report = _counted_from(report, first)
    print(json.dumps(report.to_dict()) if args.json else report)
    return int(bool(report.findings or (args.strict and report.remarks)))


def _counted_from(report: AuditReport, first: int) -> AuditReport:
    """The report on rows ``first`` onwards, with the rows' numbers in the whole source."""
    if not first:
        return report

    def moved(note: Finding) -> Finding:
        tokens = [(row + first, start, stop) for row, start, stop in note.tokens]
        return replace(note, rows=[row + first for row in note.rows], tokens=tokens)

    return replace(
        report,
        findings=[moved(finding) for finding in report.findings],
        remarks=[moved(remark) for remark in report.remarks],
        skipped=[f"The {first:,} oldest rows.", *report.skipped],
    )
