"""The command that explains an iteration of the running job."""

import shlex

from engine.run import Run
from engine.utils.current_run import current_run
from engine.utils.explaining import EXPLAIN_VARIABLE
from engine.utils.urls import redact_urls


def explain_command(iteration: int) -> str:
    """Return the command, quoted for a shell, or `""` if the job was not started by one."""
    run = current_run()
    if not (isinstance(run, Run) and run.command):
        return ""
    words = [redact_urls(word) for word in run.command if word != "--resume"]
    if run.has_explain_flag:
        return shlex.join([*words, "--explain", str(iteration)])
    return f"{EXPLAIN_VARIABLE}={iteration} {shlex.join(words)}"
