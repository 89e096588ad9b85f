"""The one exception that users see."""

import textwrap


class EdgeFsdilError(Exception):
    """A refusal or failure, with its cause and what to do next."""

    def __init__(self, cause: str, next_step: str) -> None:
        super().__init__(cause, next_step)
        self.cause = cause
        self.next_step = next_step

    def __str__(self) -> str:
        return f"{self.cause} {self.next_step}"


def summarize(error: BaseException) -> str:
    """A foreign exception as one short clause, fit to quote inside a cause."""
    if isinstance(error, EdgeFsdilError):
        return error.cause.rstrip(".")
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return textwrap.shorten(lines[0], 400, placeholder=" …").rstrip(".") if lines else type(error).__name__
