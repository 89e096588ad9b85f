import subprocess
import sys

PROGRAM = """
import logging
from edge_fsdil.cli.terminal import queued_output
with queued_output() as tell:
    logging.getLogger("edge_fsdil.any").warning("%s", "a\\x1b[2Jb")
    for number in range(20_000):
        tell(f"line {number} is 100%s " * 10)
"""


def test_unread_output_holds_up_neither_the_work_nor_the_exit():
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.wait(120) == 0
        assert process.stdout.readline().startswith(b"line 0 is 100%s ")
        assert process.stderr.read() == b"Warning: a\\x1b[2Jb\n"
