"""What a comparison yields, and the JSON that holds it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Literal

VERSION = 1

# One figure for each round, by contender.
Samples = dict[str, list[float]]


@dataclass
class Target:
    relation: Literal["at least", "at most"]
    bound: float

    def holds(self, figure: float) -> bool:
        return figure >= self.bound if self.relation == "at least" else figure <= self.bound


@dataclass
class Row:
    what: str
    beside: str = ""
    target: Target | None = None
    unit: str = ""
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)  # empty for a plain count
    skipped: str = ""  # why there is no figure
    failed: str = ""  # what broke

    def figures(self) -> list[float]:
        """What the target is about, round by round. A ratio within one round cancels the machine's drift."""
        if not self.theirs:
            return self.ours
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    def verdict(self) -> str:
        if self.failed or self.skipped:
            return "FAILED" if self.failed else "skipped"
        if not self.target:
            return ""
        return "met" if self.target.holds(median(self.figures())) else "MISSED"


@dataclass
class Curve:
    name: str
    title: str
    unit: str
    samples: dict[str, Samples] = field(default_factory=dict)  # by message size


@dataclass
class Results:
    facts: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)

    def save(self, path: Path) -> None:
        document = {"version": VERSION, **asdict(self)}
        for row, entry in zip(self.rows, document["rows"], strict=True):
            entry |= {"figure": median(row.figures()) if row.ours else None, "verdict": row.verdict()}
        path.write_text(json.dumps(document, indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        document = json.loads(path.read_text())
        if document.get("version") != VERSION:
            raise ValueError(f"{path} is not version {VERSION} of the results")
        rows = []
        for entry in document["rows"]:
            del entry["figure"], entry["verdict"]
            rows.append(Row(**entry | {"target": entry["target"] and Target(**entry["target"])}))
        return Results(document["facts"], rows, [Curve(**curve) for curve in document["curves"]])
