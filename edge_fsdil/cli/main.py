"""The commands, and how the program ends."""

import atexit
import gc
import io
import logging
import signal
import sys
from collections.abc import Callable
from typing import Annotated

from typer import Exit, Option, Typer

from edge_fsdil.cli import classifier, demo, learn, measure, outputs, score, watch
from edge_fsdil.cli.options import with_groups
from edge_fsdil.cli.terminal import Notices, note, say
from edge_fsdil.core.errors import EdgeFsdilError, cure_for, summarize
from edge_fsdil.core.process import prepare_process
from edge_fsdil.core.release import release

app = Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
roi = Typer(help="A view's region, which is cut out before resizing.", no_args_is_help=True)
classes = Typer(help="Change the set of classes. No engine is rebuilt, and the others are kept.", no_args_is_help=True)
app.add_typer(roi, name="roi")
app.add_typer(classes, name="classes")


def _add(group: Typer, *commands: Callable[..., None]) -> None:
    """Each under the first word of its function's name."""
    for command in commands:
        group.command(command.__name__.partition("_")[0])(with_groups(command))


_add(app, demo.demo, learn.init, learn.learn, learn.correct, watch.infer, score.score, score.explain, watch.serve)
_add(app, classifier.status, classifier.history, classifier.rollback, classifier.save, classifier.load)
_add(app, classifier.merge, classifier.export, outputs.events, outputs.publish, outputs.retire)
_add(app, measure.evaluate, measure.bench, measure.doctor)
_add(roi, classifier.set_region, classifier.show_region, classifier.clear_region)
_add(classes, learn.add_class, classifier.remove_class, classifier.rename_class, classifier.threshold_of_class)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(release())
        raise Exit


@app.callback()
def _root(
    _: Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the release.")] = False,
) -> None:
    """A camera classifier that keeps learning on the device, and stores no pictures.

    Exit codes: 0 done; 1 refused or failed; 2 wrong usage; 3 learned but not activated.
    """


def main() -> None:
    prepare_process()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name in any alphabet, on a terminal that knows only ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("edge_fsdil")
    log.handlers, log.propagate = [Notices()], False
    log.setLevel(logging.INFO)
    # As Ctrl-C does, so that the camera is released: a CSI camera stays wedged otherwise.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="edge-fsdil")
    except EdgeFsdilError as error:
        note(f"Error: {error.cause}")
        note(error.next_step)
        sys.exit(1)
    except (OSError, MemoryError) as error:
        note(f"Error: {getattr(error, 'filename', None) or 'The system'}: {summarize(error)}.")
        note(cure_for(error) if isinstance(error, OSError) else "Close other programs, or give it less at once.")
        sys.exit(1)


atexit.register(gc.freeze)  # collecting PyTorch's objects would hold up the exit for half a second
