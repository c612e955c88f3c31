"""Turns the records of `incidents.json` into the rows of a table, which are also the marks."""

from collections import defaultdict
from typing import Any

Incident = dict[str, Any]

ROWS_PER_KIND = 200
_COLUMNS = ("iteration", "kind", "action", "message")


def incident_rows(incidents: list[Incident]) -> list[dict[str, Any]]:
    """A row for each incident, by iteration. Where a kind has too many, near ones share a row."""
    by_kind = defaultdict(list)
    for incident in incidents:
        by_kind[str(incident.get("kind", "")), str(incident.get("action", ""))].append(incident)
    rows = [
        {
            "first": min(each["iteration"] for each in group),
            "last": max(each["iteration"] for each in group),
            "count": len(group),
            "kind": kind,
            "action": action,
            "message": _message(group[0]),
        }
        for (kind, action), alike in by_kind.items()
        for group in _groups(alike)
    ]
    return sorted(rows, key=lambda row: row["first"])


def _groups(alike: list[Incident]) -> list[list[Incident]]:
    if len(alike) <= ROWS_PER_KIND:
        return [[incident] for incident in alike]
    iterations = [incident["iteration"] for incident in alike]
    first, groups = min(iterations), defaultdict(list)
    width = (max(iterations) - first) // ROWS_PER_KIND + 1
    for incident in alike:
        groups[(incident["iteration"] - first) // width].append(incident)
    return list(groups.values())


def _message(incident: Incident) -> str:
    details = (f"{key} {value}" for key, value in incident.items() if key not in _COLUMNS)
    return str(incident.get("message") or ", ".join(details))
