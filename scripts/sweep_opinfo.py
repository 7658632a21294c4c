"""Imports each of OpInfo's ops on its samples, and counts those that agree with PyTorch, whole and sharded.

Usage: python scripts/sweep_opinfo.py [GLOB...]
"""

import sys
import traceback
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

from spmd.interop.torch.audit.forks import Death, forked

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from opinfo_trials import INFOS, Verdict, judge, samples

SAMPLES = 6
OUTCOMES = ("crashed", "wrong whole", "wrong sharded", "refused", "passed", "not exported")
"""An op counts as the first of these that a sample has."""


def verdicts(name, start):
    for sample in samples(name, SAMPLES)[start:]:
        try:
            yield judge(name, sample)
        except Exception:
            yield Verdict("crashed", traceback.format_exc(-2))


def main(patterns):
    names = [name for name in INFOS if any(fnmatchcase(name, pattern) for pattern in patterns or "*")]
    by_op, by_sample = Counter(), Counter()
    for name, found in forked(verdicts, names):
        found = [Verdict("crashed", each.cause) if isinstance(each, Death) else each for each in found]
        worst = min(found, key=lambda each: OUTCOMES.index(each.outcome), default=Verdict("not exported"))
        by_op[worst.outcome] += 1
        by_sample.update(each.outcome for each in found)
        if worst.outcome != "passed":
            count = sum(each.outcome == worst.outcome for each in found)
            print(
                f"{name}: {worst.outcome}, {count} of {len(found)}: {' '.join(worst.detail.split()):.400}",
                flush=True,
            )
    print("\n| Outcome | Ops | Samples |\n|---|--:|--:|")
    for outcome in OUTCOMES:
        print(f"| {outcome} | {by_op[outcome]} | {by_sample[outcome]} |")


if __name__ == "__main__":
    main(sys.argv[1:])
