"""The flags by which a command that is advised finds what the advice is about."""

from pathlib import Path

from edge_fsdil.core.paths import home_path
from edge_fsdil.learning.report import Flags
from edge_fsdil.site.folder import SiteFolder


def flags_of(
    site: SiteFolder, name: str, view: str | None, files: Path | None = None, table: Path | None = None
) -> Flags:
    """Of a classifier, with the folder or the recording and the table that were given, if any."""
    setup, homes = site.setup(), site.homes()
    place = () if site.path == home_path(None) else ("--home", str(site.path))
    own = [each.name for each in setup.views.values() if each.classifier == name]
    classifier = (*place, *("--classifier", name) * (len(homes) > 1))
    camera = (*place, "--view", view or own[0]) if len(setup.views) > 1 and own else classifier
    if table:
        given = (*(("--from", str(files)) if files else ()), "--labels", str(table), *(camera if view else classifier))
    else:
        are_cut_out = view is None and len(own) != 1
        given = ("--from", str(files), *(("--home", str(homes[name])) if are_cut_out else camera)) if files else ()
    return Flags(camera if view else classifier, camera, given)
