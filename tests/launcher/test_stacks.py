"""Reading the stack of a thread that is running."""

import gc
import random
import threading
import time

import pytest

from engine.launcher import stacks


def recurse(depth):
    return recurse(depth - 1) if depth else time.sleep(0)


def read_the_stack_of_a_busy_thread():
    def keep_busy():
        chance = random.Random(0)
        while not finished.is_set():
            recurse(chance.randrange(200))

    def release_the_gil(*_):  # as a collection does when it frees a tensor
        if threading.current_thread() is threading.main_thread():
            time.sleep(1e-5)

    finished, thread = threading.Event(), threading.Thread(target=keep_busy, daemon=True)
    thread.start()
    gc.callbacks.append(release_the_gil)
    gc.set_threshold(10)
    found = [[frame.name for frame in stacks.frames_of(thread)] for _ in range(100)]
    finished.set()
    thread.join()
    return {tuple(names[:4]) for names in found if "recurse" in names}


def test_a_garbage_collection_during_the_read_does_not_crash_the_process(run_ranks):
    outermost = {("_bootstrap", "_bootstrap_inner", "run", "keep_busy")}
    assert run_ranks(read_the_stack_of_a_busy_thread, 2) == 2 * [outermost]


@pytest.mark.parametrize("is_enabled", [False, True])
def test_the_garbage_collector_is_left_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        frames = stacks.frames_of(threading.current_thread())
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
    assert any("stacks.frames_of(" in frame.line for frame in frames)


def test_a_thread_that_is_not_running_has_no_frames():
    assert not stacks.frames_of(threading.Thread())
