"""What the ranks of a job with --min-machines check and record. No launcher takes part."""

import itertools
import json
import random

import pytest

from engine.utils.machines import MACHINES_VARIABLE, Machines, world_sizes
from tests.trainers import toy_trainer

WARNING = "samples depend on the number of ranks"


@pytest.fixture
def machines(monkeypatch):
    def set_machines(minimum, ranks, changes=()):
        monkeypatch.setenv(MACHINES_VARIABLE, json.dumps(Machines("job", minimum, ranks, changes)))

    return set_machines


def test_the_world_sizes_are_those_of_all_choices_with_machine_0(machines):
    generator = random.Random(0)
    for _ in range(50):
        first, *others = ranks = generator.choices([1, 2, 3, 8], k=generator.randint(2, 7))
        machines(minimum := generator.randint(1, len(ranks)), ranks)
        choices = [itertools.combinations(others, n) for n in range(minimum - 1, len(ranks))]
        assert world_sizes() == sorted({first + sum(each) for each in itertools.chain(*choices)})


def test_a_batch_must_suit_every_world_size(run, machines):
    machines(1, [1, 2, 2])
    run.train("SOLVER.IMS_PER_BATCH", 36, "SOLVER.ACCUMULATE_STEPS", 2, expect=2)
    assert "which 5 ranks with 2 accumulation steps cannot share equally" in run.output
    assert "Use 30 or 60, or raise --min-machines, which allows 1, 3, 5 ranks." in run.output


def test_a_pipelines_stages_must_suit_every_world_size(run, machines):
    machines(1, [2, 1])
    run.train("PARALLEL.STRATEGY", "pipeline", "PARALLEL.PIPELINE.STAGES", 2, ranks=2, expect=2)
    assert "the job may, with --min-machines, have 3" in run.output


def test_a_loader_of_the_users_gets_a_warning(machines, caplog):
    machines(1, [1, 1])
    toy_trainer().train(0, 1)
    assert caplog.text.count(WARNING) == 1


def test_a_change_that_a_checkpoint_holds_is_not_recorded_again(run, machines):
    machines(1, [1, 1, 1], [(0, [0])])
    run.train("SOLVER.MAX_ITER", 2)
    assert run.output.count("Machine 1 is gone. Machine 2 is gone.") == 1
    assert WARNING not in run.output
    run.train("--resume", "SOLVER.MAX_ITER", 4)
    assert "is gone" not in run.output
    record = json.loads((run.folder / "incidents.json").read_text())
    assert (record["kind"], record["before"], record["after"]) == ("machines", 3, 1)
