"""The latest result of each benchmark, from pytest-benchmark's saved runs."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from bench.settings import SIZE_DIVISOR


@dataclass(frozen=True)
class Result:
    test: str  # the function, without "test_"
    case: str
    figures: dict | None  # None if it failed or has not run
    run: dict | None

    def compute_ratio(self, numerator, denominator):
        return self.figures["seconds"][numerator] / self.figures["seconds"][denominator]


def read_latest_results(directory):
    """Each group's results, from the runs at the present sizes."""
    runs = [json.loads(path.read_text()) for path in Path(directory).rglob("*.json")]
    runs = [run for run in runs if run.get("harness", {}).get("shrink") == SIZE_DIVISOR]
    listed, latest = {}, {}
    for run in sorted(runs, key=lambda run: run["datetime"]):
        files = defaultdict(list)
        for node in run["harness"]["collected"]:
            files[node.partition("::")[0]].append(node)
        listed |= files
        latest |= {b["fullname"]: (b["extra_info"] or None, run) for b in run["benchmarks"]}
        latest |= dict.fromkeys(run["harness"]["failed"], (None, None))
    groups = defaultdict(list)
    for file, nodes in listed.items():
        for node in nodes:
            test, _, case = node.partition("::test_")[2].removesuffix("]").partition("[")
            result = Result(test, case, *latest.get(node, (None, None)))
            groups[Path(file).stem.removeprefix("test_")].append(result)
    return groups
