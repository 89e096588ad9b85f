import os
import subprocess
import sys

import pytest

WITH_AN_EARLIER_THREAD = """
import os, threading, time
from edge_fsdil.live.priority import lower_priority
earlier = threading.Thread(target=time.sleep, args=[60], daemon=True)
earlier.start()
lower_priority()
print(os.sched_getscheduler(0), os.sched_getscheduler(earlier.native_id))
"""


def test_learning_gives_way_in_threads_that_were_already_running():
    if subprocess.run(["chrt", "--idle", "0", "true"], check=False).returncode:
        pytest.skip("This sandbox has no idle scheduling.")
    policies = subprocess.check_output([sys.executable, "-c", WITH_AN_EARLIER_THREAD], text=True)
    assert policies.split() == [str(os.SCHED_IDLE)] * 2
