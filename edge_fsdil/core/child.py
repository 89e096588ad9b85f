"""Running a function in a process of its own, so that its memory and its crashes stay there and its error comes back.

The order and the messages travel through pipes, so pictures among them never reach the disk.
A child ends with its parent. `multiprocessing` is not used, since its children run the user's main module again.
"""

import logging
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from edge_fsdil.core.errors import EdgeFsdilError, as_ours
from edge_fsdil.core.process import prepare_process

Message = TypeVar("Message")
Send = Callable[[Any], None]

_KEPT_LINES = 200

log = logging.getLogger(__name__)


class KilledError(EdgeFsdilError):
    """The child was ended from outside, so the same work may succeed another time."""


class OutOfMemoryError(KilledError):
    """By SIGKILL, of which that is the usual cause."""


class CrashedError(EdgeFsdilError):
    """The child died by itself, with no exception to report."""


class Child:
    def __init__(self, target: str, order: object, what: str, cwd: Path | None = None) -> None:
        """`target` is "module:function", which takes `order` and `send`.

        `what` names the work at the start of a sentence, such as "The build".
        """
        self._order, self._what = order, what
        self._output: deque[str] = deque(maxlen=_KEPT_LINES)
        # The package may be running from a checkout that is not installed.
        start = "import sys; sys.path.insert(0, sys.argv[1]); from edge_fsdil.core.child import main; main(sys.argv[2])"
        self._process = subprocess.Popen(
            [sys.executable, "-c", start, str(Path(__file__).parents[2]), target],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=cwd,
        )
        self.pid = self._process.pid

    def messages(self, kind: type[Message]) -> Iterator[Message]:
        """What the function sends, until it returns. If it raises or its process dies, this raises with the cause."""
        process, failure = self._process, None
        assert process.stdin and process.stdout and process.stderr
        lines = (line.decode(errors="replace").strip() for line in process.stderr)
        listener = threading.Thread(target=self._output.extend, args=(filter(None, lines),), daemon=True)
        listener.start()
        with suppress(BrokenPipeError), process, Connection(os.dup(process.stdout.fileno()), writable=False) as channel:
            try:
                with suppress(OSError, EOFError):
                    pickle.dump(self._order, process.stdin)
                    process.stdin.flush()
                    while True:
                        if isinstance(message := channel.recv(), EdgeFsdilError):
                            failure = message
                        else:
                            yield message
                process.wait()
            finally:
                process.kill()
                listener.join()
        if failure or process.returncode:
            log.debug("%s printed:\n%s", self._what, "\n".join(self._output))
            raise failure or self._death()

    def result(self, kind: type[Message]) -> Message:
        """The last message."""
        return list(self.messages(kind))[-1]

    def kill(self) -> None:
        self._process.kill()

    def _death(self) -> EdgeFsdilError:
        code = self._process.returncode
        if code == -signal.SIGKILL:
            return OutOfMemoryError(
                f"{self._what} was killed (SIGKILL).",
                "The system does that when memory runs out, which `dmesg` would show. Try again.",
            )
        if code in (-signal.SIGTERM, -signal.SIGINT):
            return KilledError(f"{self._what} was stopped ({signal.Signals(-code).name}).", "Try again.")
        ending = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"ended with code {code}"
        last_words = f": {self._output[-1].rstrip('.')}" if self._output else ""
        return CrashedError(f"{self._what} {ending}{last_words}.", "Run `edge-fsdil doctor`.")


def main(target: str) -> None:
    prepare_process()
    channel, sending = Connection(os.dup(1), readable=False), threading.Lock()
    os.dup2(2, 1)  # libraries print, too

    def send(message: object) -> None:
        with sending:
            channel.send(message)

    try:
        order = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        pkgutil.resolve_name(target)(order, send)
    except EdgeFsdilError as error:
        send(EdgeFsdilError(error.cause, error.next_step))  # a subclass might not unpickle
    except Exception as error:
        send(as_ours(error))
        raise


def _end_with_parent() -> None:
    os.read(0, 1)  # nothing follows the order, so this returns when the parent's end of the pipe closes
    os._exit(1)
