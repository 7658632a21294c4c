"""Estimates beside measured runs: a table of the errors by source, and a plot."""

import sys
from collections.abc import Sequence
from zlib import crc32

import matplotlib.pyplot as plt

from spmd.jobs.accuracy import Compared, compare, errors_of, overall, time_lost
from spmd.jobs.runs import read_runs


def is_set_aside(each: Compared) -> bool:
    """A quarter of the families, to which no constant is fitted."""
    return crc32(each.run.family.encode()) % 4 == 0


def row(name: str, compared: Sequence[Compared]) -> str:
    timed = [each for each in compared if each.time_error is not None]
    errors, aside = overall(compared), [each for each in timed if is_set_aside(each)]
    shares = [errors.time_error, errors.time_bias, overall(aside).time_error, time_lost(compared)]
    shares += [errors.memory_error, errors_of(compared).fits_right]
    cells = ["" if share is None else f"{share:.1%}".replace("-", "−") for share in shares]
    cells[2] += f" ({len(aside)})" * bool(aside)
    return f"| {name} | {len(timed) or ''} | {' | '.join(cells)} |"


def plot(sources: dict[str, list[Compared]], path: str) -> None:
    plt.rcParams.update({"svg.hashsalt": "spmd", "svg.fonttype": "none"})
    figure, axes = plt.subplots(figsize=(6, 5), layout="constrained")
    times = [seconds for own in sources.values() for each in own if (seconds := each.run.measured.step_time)]
    ends = [min(times) / 1.5, max(times) * 1.5]
    axes.fill_between(
        ends, [0.9 * end for end in ends], [1.1 * end for end in ends], color="0.88", label="within 10%"
    )
    for source, own in sorted(sources.items(), key=lambda item: -len(item[1])):
        if pairs := [(seconds, each.step_time) for each in own if (seconds := each.run.measured.step_time)]:
            axes.scatter(*zip(*pairs, strict=True), s=12, alpha=0.7, linewidths=0, label=source)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
    axes.set(xlabel="Measured seconds a step", ylabel="Estimated seconds a step")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, markerscale=2)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.endswith(".svg") else None)


def main(runs: str, picture: str) -> None:
    compared = [compare(run) for run in read_runs(runs).runs]
    sources: dict[str, list[Compared]] = {}
    for each in compared:
        sources.setdefault(each.run.source, []).append(each)
    print("| Source | Timed | Error | Bias | Set aside | Time lost | Memory | Fits |\n|---|" + "--:|" * 7)
    print(*[row(source, own) for source, own in sources.items()], row("All", compared), sep="\n")
    plot(sources, picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
