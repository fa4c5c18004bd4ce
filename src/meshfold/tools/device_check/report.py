"""Run the stages within the budget, and tell what came of them: in full as JSON, and in short as text."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from meshfold.tools.device_check.machine import Machine
from meshfold.tools.device_check.plan import SHARES, Stage
from meshfold.tools.device_check.workers import Record, run_all
from meshfold.tools.tables import table

_FAILURES = ("failed", "crashed", "hung")
_VERDICTS = ("passed", *_FAILURES, "skipped", "not reached")
_MOST_FAILURES_SHOWN = 20

Records = dict[str, list[Record]]  # by stage


def _unstarted(stage: Stage) -> list[Record]:
    return [
        label | ({"verdict": "skipped", "message": why_skipped} if why_skipped else {"verdict": "not reached"})
        for label, _, why_skipped in stage.entries
    ]


def _line(stage: str, record: Record) -> str:
    what = ", ".join(str(record[field]) for field in ("op", "path", "dtype", "size", "form") if field in record)
    lines = record.get("message", "").strip().splitlines()
    gist = next((line for line in reversed(lines) if "Error: " in line or "Mismatch: " in line), "".join(lines[-1:]))
    return f"{record['verdict']} in {stage}: {what}: {gist.strip()[:200]}"


def _run_stage(stage: Stage, records: Sequence[Record], seconds: float) -> None:
    due = [(entry.task, record) for entry, record in zip(stage.entries, records, strict=True) if not entry.why_skipped]
    print(f"{stage.name}: {len(due)} tasks, in at most {max(seconds, 0):.0f} s", flush=True)
    tasks, deadline = [task for task, _ in due], time.monotonic() + seconds
    with closing(run_all(tasks, stage.teams, stage.team_size, deadline, stage.patience)) as outcomes:
        for index, outcome in outcomes:
            (record := due[index][1]).update(outcome)
            if record["verdict"] in _FAILURES:
                print(_line(stage.name, record), flush=True)


def _counts(records: Sequence[Record]) -> dict[str, int]:
    verdicts = Counter(record["verdict"] for record in records)
    parts = [part for record in records for part in (record, *record.get("contenders", {}).values())]
    return {each: verdicts[each] for each in _VERDICTS} | {"launches": sum(part.get("launches", 0) for part in parts)}


def _failures(records: Records) -> list[str]:
    return [_line(stage, each) for stage, own in records.items() for each in own if each["verdict"] in _FAILURES]


def _verdict(records: Records) -> str:
    verdicts = {record["verdict"] for own in records.values() for record in own}
    if verdicts & {*_FAILURES}:
        return "failed"
    if "passed" not in verdicts:
        return "nothing ran"
    return "passed as far as it got" if "not reached" in verdicts else "passed"


def _write(path: Path, records: Records, machine: Machine, budget: float, seconds: float) -> None:
    report = {
        "verdict": _verdict(records),
        "budget_seconds": budget,
        "seconds": round(seconds, 1),
        "machine": machine._asdict() | {"gpus": [gpu._asdict() for gpu in machine.gpus]},
        "summary": {stage: _counts(own) for stage, own in records.items()},
        "stages": records,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=1) + "\n")


def _bandwidths(records: Sequence[Record]) -> str:
    timed = [record for record in records if "contenders" in record]
    names = list(dict.fromkeys(who for record in timed for who in record["contenders"]))
    rows = [["GB/s", *names]]
    for record in timed:
        rates = (record["contenders"].get(who, {}).get("bytes_per_second") for who in names)
        rows.append([f"{record['op']}, {record['dtype']}", *(f"{each / 1e9:.1f}" if each else "-" for each in rates)])
    return table(rows, right=range(1, len(rows[0]))) if timed else ""


def _times(records: Sequence[Record]) -> str:
    rows = [
        [record["op"], who, *(f"{each[key] * 1e3:.2f}" if key in each else "-" for key in ("seconds", "busy_seconds"))]
        for record in records
        for who, each in record.get("contenders", {}).items()
    ]
    return table([["one rank", "", "ms", "of which the GPU is busy"], *rows], right=(2, 3)) if rows else ""


def _summary(records: Records, machine: Machine) -> str:
    head = ["stage", *_counts([])]
    rows = [[stage, *map(str, _counts(own).values())] for stage, own in records.items()]
    parts = [
        _times(records.get("one-rank", [])),
        _bandwidths(records.get("timings", [])),
        "\n".join(_failures(records)[:_MOST_FAILURES_SHOWN]),
        machine.why_no_kernels,
        table([head, *rows], right=range(1, len(head))),
    ]
    return "\n\n".join(part for part in parts if part)


def run(stages: Sequence[Stage], machine: Machine, budget: float, path: Path) -> int:
    """Give the exit status. The report is written however this ends."""
    started, records = time.monotonic(), {stage.name: _unstarted(stage) for stage in stages}
    try:
        for stage in stages:
            spent = time.monotonic() - started
            _write(path, records, machine, budget, spent)  # in case this process is killed
            share = 1 if stage is stages[-1] else SHARES[stage.name]
            _run_stage(stage, records[stage.name], (budget - spent) * share)
    finally:
        _write(path, records, machine, budget, time.monotonic() - started)
        print(f"\n{_summary(records, machine)}\n\n{_verdict(records)}; the report is in {path}", flush=True)
    return int(not _verdict(records).startswith("passed"))
