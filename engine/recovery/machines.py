"""Records each change of the machines of a job with `--min-machines`."""

from engine.utils.machines import job_machines
from engine.utils.restarts import restart_counts

from .incidents import Incidents


def record_machine_changes(incidents: Incidents, iteration: int) -> None:
    """Add the launcher's changes that `incidents` lacks, as no checkpoint has followed them."""
    if not (machines := job_machines()):
        return
    known = {(each["job"], each["restart"]) for each in incidents.of_kind("machines")}
    after = set(range(len(machines.ranks)))
    for restart, members in machines.changes:
        before, after = after, set(members)
        if (machines.job, restart) in known:
            continue
        lost, joined = sorted(before - after), sorted(after - before)
        causes = [f"Machine {machine} is gone." for machine in lost]
        causes += [f"Machine {machine} has joined." for machine in joined]
        outcome = f"The job goes on with {len(after)} of {len(machines.ranks)} machines."
        incidents.add(
            *(iteration, "machines", "restart", " ".join([*causes, outcome])),
            is_logged=str(restart) != restart_counts()[0],
            before=len(before),
            after=len(after),
            lost=lost,
            joined=joined,
            job=machines.job,
            restart=restart,
        )
