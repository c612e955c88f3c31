"""Logging to the console and to a run's log files."""

import logging
import os
import sys
from collections import deque
from contextlib import suppress

from tqdm import tqdm

from .current_run import holds_log, stop_holding_logs
from .output_file import OutputFile, close_output_files
from .urls import redact_urls

_COLOURS = {logging.WARNING: "33", logging.ERROR: "31", logging.CRITICAL: "31"}


class _Formatter(logging.Formatter):
    def __init__(self, name: str, abbrev_name: str, color: bool) -> None:
        super().__init__(datefmt="%m/%d %H:%M:%S")
        self._name, self._abbrev_name, self._color = name, abbrev_name, color

    def format(self, record: logging.LogRecord) -> str:
        return redact_urls(super().format(record))

    def formatMessage(self, record: logging.LogRecord) -> str:
        source = record.name.replace(self._name, self._abbrev_name, 1)
        head = f"[{self.formatTime(record, self.datefmt)} {source}]"
        if record.levelno >= logging.WARNING:
            head += f" {record.levelname}"
        if self._color:
            head = f"\033[{_COLOURS.get(record.levelno, '2')}m{head}\033[0m"
        return f"{head} {record.message}"


class _Console(logging.Handler):
    """Prints above the progress bar, to the current `sys.stdout`."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        with suppress(OSError):  # a closed terminal or pipe must not end the run
            tqdm.write(self.format(record), file=sys.stdout, nolock=True)
            sys.stdout.flush()


class LogFile(logging.Handler):
    """Appends to a file. While that file is an earlier run's, records wait in memory."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._file = OutputFile.at(path)
        self._lines: deque[str] = deque()

    def handle(self, record: logging.LogRecord) -> bool:
        # The handler's lock is left out. Writing may log a warning or wait for a thread that does,
        # and either could deadlock.
        if accepted := bool(self.filter(record)):
            self.emit(record)
        return accepted

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record) + "\n")
        self.flush()

    def is_held(self) -> bool:
        return holds_log(self._path)

    def flush(self) -> None:
        with suppress(IndexError):  # another thread took the last line
            while self._lines and not self.is_held():
                self._file.append(self._lines.popleft())

    def close(self) -> None:
        """Close the file. A later record opens it again."""
        self._file.close()


def flush_logs() -> None:
    """Write the waiting records of the runs that have started."""
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in logger.handlers if isinstance(logger, logging.Logger) else ():
            if isinstance(handler, LogFile):
                handler.flush()


def release_logs() -> None:
    """Write all waiting records, even those of a run that never started, and finish the uploads."""
    stop_holding_logs()
    flush_logs()
    close_output_files()


def setup_logger(
    output: str | None = None,
    distributed_rank: int = 0,
    *,
    color: bool = True,
    name: str = "engine",
    abbrev_name: str | None = None,
    enable_propagation: bool = False,
    configure_stdout: bool = True,
) -> logging.Logger:
    """Set up the logger `name` and return it. A second call replaces the first one's outputs.

    Args:
        output: a `.txt` or `.log` file, or a folder for `log.txt`. Rank N > 0 adds `.rankN`.
        distributed_rank: only rank 0 logs to the console.
        color: colour the console's lines, if it is a terminal.
        abbrev_name: what to show in place of `name`.
        enable_propagation: also pass the records to the root logger.
        configure_stdout: whether to log to the console at all.
    """
    logger = logging.getLogger(name)
    logger.setLevel(logging.DEBUG)
    logger.propagate = enable_propagation

    def replace(kind: type, handler: logging.Handler, color: bool = False) -> None:
        for old in [old for old in logger.handlers if isinstance(old, kind)]:
            logger.removeHandler(old)
            old.close()
        handler.setFormatter(_Formatter(name, abbrev_name or name, color))
        logger.addHandler(handler)

    shown = configure_stdout and distributed_rank == 0
    console = _Console() if shown else logging.NullHandler()
    replace(_Console, console, color and sys.stdout.isatty() and "NO_COLOR" not in os.environ)
    if output:
        path = os.fspath(output)
        path = path if path.endswith((".txt", ".log")) else os.path.join(path, "log.txt")
        replace(LogFile, LogFile(f"{path}.rank{distributed_rank}" if distributed_rank else path))
    return logger


def _log_files() -> list[LogFile]:
    return [h for h in logging.getLogger("engine").handlers if isinstance(h, LogFile)]


def drop_log_files() -> None:
    """Stop logging to files."""
    for handler in _log_files():
        logging.getLogger("engine").removeHandler(handler)
        handler.close()
    release_logs()


def discard_held_logs() -> None:
    """Stop logging to the files of a run that will not start, without writing to them."""
    for handler in _log_files():
        if handler.is_held():
            logging.getLogger("engine").removeHandler(handler)


def ensure_logger(rank: int) -> None:
    """Log to the console, unless the program has set up logging in its own way."""
    if not logging.getLogger("engine").hasHandlers():
        setup_logger(distributed_rank=rank)


def log_to_files_only(level: int, message: str) -> None:
    """Add to the run's log files a message that reaches the console in another way."""
    record = logging.LogRecord("engine", level, "", 0, message, None, None)
    for handler in _log_files():
        handler.handle(record)
