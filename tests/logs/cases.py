"""Every labelled log."""

import csv
from pathlib import Path

from . import other_cases, vllm_histories, vllm_rivals
from .writing import Case

KNOWN_FOLDER = Path(__file__).parent / "known"


def _known() -> list[Case]:
    with (KNOWN_FOLDER / "expected.tsv").open(encoding="utf-8") as table:
        return [
            Case(
                row["file"],
                (KNOWN_FOLDER / row["file"]).read_bytes().decode(),
                row["cause"],
                rank=None if row["rank"] == "-" else int(row["rank"]),
            )
            for row in csv.DictReader(table, delimiter="\t")
        ]


KNOWN = {case.name: case for case in _known()}
HARD = {
    f"{engine}-{case.name}": case
    for engine, cases in (
        ("vllm", vllm_rivals.CASES + vllm_histories.CASES),
        ("sglang", other_cases.SGLANG),
        ("llamacpp", other_cases.LLAMACPP),
    )
    for case in cases
}
LOGS = {name: case.log for name, case in (KNOWN | HARD).items()}
