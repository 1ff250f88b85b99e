"""Interleaves the contenders, and prints their figures."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping

Figures = dict[str, float]


def compare(title: str, rounds: int, contenders: Mapping[str, Callable[[], Figures]]) -> None:
    """Each contender gives one round's figures. Ratios are to the first contender that has the measure."""
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    names = list(contenders)
    for turn in range(rounds):
        # Rotated, so that none always runs on the caches that another has warmed.
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            for measure, value in contenders[name]().items():
                samples[measure][name].append(value)

    print(f"\n## {title} ({rounds} rounds)\n")
    print("| Measure | Of | Median | Least to most | Ratio |\n|---|---|---|---|---|")
    for measure, by_name in samples.items():
        first = statistics.median(next(iter(by_name.values())))
        for name, values in by_name.items():
            median = statistics.median(values)
            ratio = f"{median / first:.3g}" if first > 0 and len(by_name) > 1 else ""
            print(
                f"| {measure} | {name} | {median:.4g} | {min(values):.4g} to {max(values):.4g} | {ratio} |",
                flush=True,
            )
