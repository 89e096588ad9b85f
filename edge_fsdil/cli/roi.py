"""roi set, show and clear."""

from typing import Annotated

import typer

from edge_fsdil import Classifier, Status
from edge_fsdil.cli import options
from edge_fsdil.cli.output import note, report

app = typer.Typer(help="The watched region, which is cut out before resizing.", no_args_is_help=True)


@app.command("set")
def set_region(
    region: Annotated[str, typer.Argument(metavar="X,Y,W,H", help="Fractions of the frame, from its top left corner.")],
    home: options.Home = None,
    as_json: options.Json = False,
) -> None:
    """Watch only this part of the frame."""
    _change(Classifier(home), region, as_json)


@app.command()
def show(home: options.Home = None, as_json: options.Json = False) -> None:
    """Show the region."""
    _show(Classifier(home).status(), as_json)


@app.command()
def clear(home: options.Home = None, as_json: options.Json = False) -> None:
    """Watch the whole frame."""
    _change(Classifier(home), None, as_json)


def _change(classifier: Classifier, region: str | None, as_json: bool) -> None:
    before, after = classifier.status(), classifier.set_region(region)
    if after.roi != before.roi:
        note(
            "Warning: what was learned through another region does not carry over. "
            "Run `edge-fsdil learn` again for each domain."
        )
    _show(after, as_json)


def _show(status: Status, as_json: bool) -> None:
    report(
        {"roi": status.roi}, as_json, ",".join(f"{part:g}" for part in status.roi) if status.roi else "The whole frame."
    )
