"""The content of `explain_N.json`, and the account of it that is printed."""

import json
import math
from typing import Any

from engine.utils.errors import first_few
from engine.utils.file_io import report_write_errors, write_text

Explanation = dict[str, Any]

_PHASES = {
    "forward": "The first output that is not finite is that of {}.",
    "backward": "The first gradient that is not finite is that of {}.",
    "update": "The optimizer's update or a hook made the weights of {} not finite.",
    None: "The step is finite. The largest gradient is that of {}.",
}


def build_explanation(
    findings: dict[str, Any], asked: int, start: int, loss: float, original_loss: float | None
) -> Explanation:
    """Complete `findings`. The losses are those of the iteration that was `asked` for."""
    offenders = findings.get("offenders", [])
    explanation = dict.fromkeys(("iteration", "rank", "samples", "files", "module", "phase"))
    explanation |= {"offenders": [], "notes": []} | findings
    for key in ("sample", "file"):
        values = [each[key] for each in offenders if each[key] is not None]
        explanation[f"{key}s"] = list(dict.fromkeys(values))
    same = None if original_loss is None else _is_same(loss, original_loss)
    replay = {"first_iteration": start, "last_iteration": asked, "loss": loss}
    return explanation | {"replay": replay | {"original_loss": original_loss, "same_loss": same}}


def _is_same(loss: float, original: float) -> bool:
    """The run may have averaged the losses in float32. Of a NaN it keeps only the first term."""
    has_finite_one = math.isfinite(loss) or math.isfinite(original)
    return math.isclose(loss, original, rel_tol=1e-6) or not has_finite_one


def publish(explanation: Explanation, path: str) -> None:
    """Print the account, and write the file."""
    print("", *_account(explanation), sep="\n", flush=True)
    # JSON has no NaN or infinity, so they become "nan" and "inf", as in incidents.json.
    plain = json.loads(json.dumps(explanation, default=str), parse_constant=lambda c: str(float(c)))
    with report_write_errors(path):
        write_text(path, json.dumps(plain, indent=2) + "\n")
    print(f"Wrote {path}", flush=True)


def _account(explanation: Explanation) -> list[str]:
    iteration, module, replay = (explanation[key] for key in ("iteration", "module", "replay"))
    asked, loss, original = (replay[key] for key in ("last_iteration", "loss", "original_loss"))
    unnamed = "the loss" if explanation["phase"] == "forward" else "an unknown module"
    name = unnamed if module is None else f"the module {module}" if module else "the model itself"
    lines = [f"Iteration {iteration}: {_PHASES[explanation['phase']].format(name)}"]
    if iteration != asked:
        lines.insert(0, f"The weights were already not finite at iteration {asked}. The cause:")
    if objective := explanation.get("objective"):
        lines.append(f"This is in the objective {objective}.")
    if operation := explanation.get("operation"):
        lines.append(f"The operation that produced it is {operation}.")
    if offenders := explanation["offenders"]:
        role = "at fault" if explanation["phase"] else "that contribute most"
        lines.append(f"The samples {role}: {first_few(map(_describe, offenders), 8)}.")
    lines += explanation["notes"]
    start = replay["first_iteration"]
    replayed = f"Replayed from iteration {start}, iteration {asked} has the loss {loss:.7g}"
    if original is None:
        return [*lines, f"{replayed}. The run folder no longer has the run's loss."]
    if replay["same_loss"]:
        return [*lines, f"{replayed}, as in the run."]
    return [
        *lines,
        f"{replayed}, but it had {original:.7g} in the run. If the code, the data, the config and "
        "the ranks are the same, this points to faulty hardware or to a nondeterministic kernel.",
    ]


def _describe(offender: dict[str, Any]) -> str:
    place = f"rank {offender['rank']}"
    if "position" not in offender:
        return f"one or more in a batch that cannot be cut into samples ({place})"
    if offender["sample"] is None:
        number, position = offender["micro_batch"], offender["position"]
        return f"one without an index ({place}, micro-batch {number}, position {position})"
    return f"{offender['sample']} ({', '.join(filter(None, [place, offender['file']]))})"
