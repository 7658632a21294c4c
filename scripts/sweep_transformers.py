"""Plans a tiny model of each architecture of transformers on a 2x2 mesh, and holds it against PyTorch.

Usage: python scripts/sweep_transformers.py [GLOB...]

A model is "not built" if the generic tiny config or batch does not suit it, so that PyTorch itself fails.
"""

import sys
import traceback
import warnings
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import transformers
from transformers.models.auto import modeling_auto

import spmd
from spmd.interop.torch.audit.forks import Death, forked
from spmd.runtime.backends import ThroughNumpy

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from tiny_transformers import assert_same_step, expected, imported_step, tiny

HEADS = ("FOR_SPEECH_SEQ_2_SEQ", "FOR_SEQ_TO_SEQ_CAUSAL_LM", "FOR_MASKED_LM", "FOR_CAUSAL_LM",
         "FOR_IMAGE_CLASSIFICATION", "FOR_AUDIO_CLASSIFICATION", "")  # fmt: skip
"""An architecture is taken with the first of these that it has."""


def architectures():
    found = {}
    for head in HEADS:
        for kind, names in getattr(modeling_auto, f"MODEL_{head}_MAPPING_NAMES".replace("__", "_")).items():
            found.setdefault(kind, names if isinstance(names, str) else names[0])
    return sorted(set(found.values()))


def verdict(name):
    try:
        module, batch = tiny(name)
        wanted = expected(module, batch)
        assert np.isfinite(wanted[0]) and all(np.isfinite(g).all() for g in wanted[1].values()), "not finite"
        assert expected(module, batch)[0] == wanted[0], "random, even in eval mode"
    except Exception as error:
        return "not built", repr(error)
    try:
        step = imported_step(module, batch)
        plan = step.plan()
        for backend in ("numpy", "torch"):
            with spmd.backend(backend), spmd.record_traffic() as traffic:
                assert_same_step(plan.run(step.weights, step.batch), wanted)
            assert traffic.bytes, "nothing moves"
    except spmd.SpmdError as error:
        return "not exported" if "cannot export" in str(error) else "refused", str(error)
    except AssertionError as error:
        return "wrong", str(error)
    except Exception:
        return "crashed", traceback.format_exc(-3)
    return "passed", ""


def main(patterns):
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", ThroughNumpy)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    names = [name for name in architectures() if any(fnmatchcase(name, each) for each in patterns or "*")]
    counts = Counter()
    for name, (found,) in forked(lambda name, start: map(verdict, [name][start:]), names):
        outcome, detail = ("died", found.cause) if isinstance(found, Death) else found
        counts[outcome] += 1
        print(f"{name}: {outcome} {' '.join(detail.split()):.600}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))


if __name__ == "__main__":
    main(sys.argv[1:])
