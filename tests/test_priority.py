import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from edge_fsdil.watching import priority
from edge_fsdil.watching.priority import INFERENCE, LEARNING, NICENESS, EngineShare

LEARNER = """
import os, sys, threading, time
from edge_fsdil.watching.priority import behind_inference
earlier = threading.Thread(target=time.sleep, args=[60], daemon=True)
earlier.start()
with behind_inference():
    print(*(os.getpriority(os.PRIO_PROCESS, thread) for thread in (0, earlier.native_id)), flush=True)
    sys.stdin.read()
"""


def start_learner():
    learner = subprocess.Popen([sys.executable, "-c", LEARNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return learner, [int(word) for word in learner.stdout.readline().split()]


def test_learning_gives_way_to_our_own_inference_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    ours = os.getpriority(os.PRIO_PROCESS, 0)
    learner, niceness = start_learner()
    learner.communicate()
    assert niceness == [ours] * 2

    with INFERENCE.running():
        assert not LEARNING.is_running()
        learner, niceness = start_learner()
        assert LEARNING.is_running() and niceness == [max(ours, NICENESS)] * 2
        learner.kill()
        learner.communicate()
        assert not LEARNING.is_running()


@pytest.mark.parametrize(("idle", "share"), [(0, 0.4), (0.08, 0.2)])
def test_a_frame_loop_rests_for_a_lesson_only_if_it_lacks_idle_time(tmp_path, monkeypatch, idle, share):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    passed, loop = [], EngineShare()
    clock = SimpleNamespace(monotonic=lambda: sum(passed), thread_time=lambda: sum(passed), sleep=passed.append)
    monkeypatch.setattr(priority, "time", clock)
    with LEARNING.running():
        for _ in range(500):
            with loop.working():
                passed.append(0.02)
            loop.rest_if_due()
            passed.append(idle)
    assert 500 * 0.02 / sum(passed) == pytest.approx(share, abs=0.01)


def test_numpy_loads_with_threads_that_leave_the_cores_to_the_engine():
    program = (
        "import os, sys\n"
        "told = lambda: print(os.environ.get('OPENBLAS_THREAD_TIMEOUT'))\n"
        "sys.addaudithook(lambda event, about: event == 'import' and about[0] == 'numpy' and told())\n"
        "import edge_fsdil"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS")}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment).split() == [b"4"]
