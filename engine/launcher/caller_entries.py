"""Gives ranks that do not import the main script what the caller has registered."""

import os
import sys
from typing import Any

from engine import comm
from engine.utils.registrations import TableName, shared_tables

from . import pickling


class CallerEntries:
    """The entries of all tables. Unpickling this puts them in the tables of that process."""

    def __init__(self) -> None:
        self._entries = {name: dict(table.entries()) for name, table in shared_tables().items()}

    def leave_out_unpicklable(self, known: list[Any]) -> None:
        """The job may not need those entries, so they are no error."""
        for entries in self._entries.values():
            for key, entry in entries.items():
                try:
                    with open(os.devnull, "wb") as nowhere:
                        pickling.dump({str(key): entry}, nowhere, known)
                except pickling.UnpicklableError as error:
                    entries[key] = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _install, (self._entries,)


def _install(entries_by_table: dict[TableName, dict[Any, Any]]) -> None:
    for name, table in shared_tables().items():
        entries = table.entries()
        own = dict(entries)
        entries.clear()
        for key, entry in entries_by_table.get(name, own).items():
            if not isinstance(entry, pickling.UnpicklableError):
                entries[key] = entry
            elif key in own:
                entries[key] = own[key]
            elif comm.is_main_process():
                problem = f"The ranks lack the {name[1]} {key!r}, which cannot be pickled"
                print(f"warning: {problem}: {entry}.", file=sys.stderr)
