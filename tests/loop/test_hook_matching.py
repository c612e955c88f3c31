"""A hook on rank 0 alone is never taken for a hook that all ranks have."""

import pytest

from engine import HookBase, comm
from engine.checkpoint import DetectionCheckpointer
from engine.hooks import EvalHook, PeriodicCheckpointer
from engine.utils import InputError
from tests.parallel.training import Checks
from tests.trainers import toy_trainer

on_two = Checks(2)


def on_rank_0(hook):
    return hook if comm.is_main_process() else None


def count_ranks():
    return {"ranks": sum(comm.all_gather(1))}


def iterations_of(trainer, name):
    return [iteration for _, iteration in trainer.storage.history(name).values()]


@on_two.each(2, 3)
def a_local_evaluation_may_come_before_a_shared_one(folder, period):
    local, shared = EvalHook(period, lambda: {"local": 1}), EvalHook(3, count_ranks)
    trainer = toy_trainer(on_rank_0(local), shared)
    trainer.train(0, 7)
    assert trainer.on_all_ranks(shared) and not trainer.on_all_ranks(local)
    assert iterations_of(trainer, "ranks") == [2, 5, 7]
    if comm.is_main_process():
        assert iterations_of(trainer, "local") == [*range(period - 1, 6, period), 7]


@on_two
def functions_from_one_factory_are_told_apart(folder):
    def evaluation(name):
        return EvalHook(3, lambda: {name: 1})

    local, shared = evaluation("local"), evaluation("shared")
    trainer = toy_trainer(on_rank_0(local), shared)
    trainer.train(0, 0)
    assert trainer.on_all_ranks(shared) and not trainer.on_all_ranks(local)


class Counter(HookBase):
    same_on_all_ranks = True

    def __init__(self, increment):
        self.increment, self.count = increment, 0

    def after_step(self):
        self.count += self.increment

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state_dict):
        self.count = state_dict["count"]


@on_two
def a_resume_finds_the_shared_hook_under_each_ranks_own_key(folder):
    def launch(evaluate):
        counter = Counter(1)
        trainer = toy_trainer(on_rank_0(EvalHook(0, dict)), EvalHook(3, evaluate))
        saver = DetectionCheckpointer(trainer.model, folder, trainer=trainer)
        trainer.register_hooks([on_rank_0(Counter(10)), counter, PeriodicCheckpointer(saver, 0)])
        saver.resume_or_load("")
        trainer.train(trainer.finished_iter + 1, 5)
        return trainer, counter

    with pytest.raises(ZeroDivisionError):
        launch(lambda: 1 / 0)
    trainer, counter = launch(count_ranks)
    assert (trainer.start_iter, iterations_of(trainer, "ranks"), counter.count) == (3, [2, 5], 5)


@on_two
def a_rank_that_saved_nothing_gets_the_shared_hooks_state(folder):
    for max_iter in (2, 3):
        counter = Counter(1)
        trainer = toy_trainer(on_rank_0(Counter(10)), counter)
        saver = DetectionCheckpointer(trainer.model, folder, trainer=trainer)
        saver.resume_or_load("")
        trainer.train(trainer.finished_iter + 1, max_iter)
        saver.save("model_final")
        comm.synchronize()
    assert counter.count == 3


@on_two
def settings_may_differ_between_ranks(folder):
    hook = Counter(comm.get_rank())
    trainer = toy_trainer(hook)
    trainer.train(0, 1)
    assert trainer.on_all_ranks(hook)


@on_two
def a_hook_may_declare_where_it_runs(folder):
    local, shared = Counter(1), Counter(1)
    local.runs_on_all_ranks = False
    trainer = toy_trainer(on_rank_0(local), shared)
    trainer.train(0, 1)
    assert trainer.on_all_ranks(shared) and not trainer.on_all_ranks(local)

    local.runs_on_all_ranks = True
    with pytest.raises(InputError, match="Counter on rank 0 has runs_on_all_ranks = True"):
        toy_trainer(on_rank_0(local)).train(0, 1)


test_on_two_ranks = on_two.as_test()
