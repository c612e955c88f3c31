import pytest
import torch

from engine import HookBase, comm
from engine.testing import run_hook
from engine.utils import InputError


class Forgetful(HookBase):
    steps = 0

    def after_step(self):
        self.steps += 1 + comm.get_rank()
        self.trainer.storage.put_scalar("steps", self.steps)


class Careful(Forgetful):
    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_each_rank_gives_back_its_own_copy_of_the_hook_and_its_metrics():
    hook, before = Forgetful(), torch.get_rng_state()
    first, second = run_hook(hook, ranks=2, iterations=6)
    assert (hook.steps, first.hook.steps, second.hook.steps) == (0, 6, 12)
    assert second.metrics["steps"] == {i: 2 * (i + 1) for i in range(6)}
    assert first.metrics["total_loss"] == second.metrics["total_loss"]
    assert first.metrics["toy/error"].keys() == {4, 6}
    assert torch.equal(first.weights["0.weight"], second.weights["0.weight"])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("ranks", [1, 3])
def test_resume_at_exposes_state_that_is_not_saved(ranks):
    unbroken = run_hook([], ranks=ranks)[-1]
    resumed = run_hook([Careful(), Forgetful()], ranks=ranks, resume_at=7)[-1]
    assert [hook.steps for hook in resumed.hook] == [10 * ranks, 3 * ranks]
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)


@pytest.mark.parametrize(("ranks", "kind"), [(1, InputError), (2, AssertionError)])
def test_what_a_hook_raises_on_any_rank_reaches_the_test(ranks, kind):
    class Failing(HookBase):
        def after_backward(self):
            if comm.get_rank() == ranks - 1:
                raise kind("it went wrong")

    with pytest.raises(kind, match="it went wrong") as caught:
        run_hook(Failing(), ranks=ranks)
    assert f"On rank {ranks - 1}" in caught.value.__notes__[-1]
