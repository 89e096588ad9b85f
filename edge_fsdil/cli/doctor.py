"""doctor."""

from typing import Annotated

import typer

from edge_fsdil import EdgeFsdilError
from edge_fsdil.cli import options
from edge_fsdil.cli.output import emit, say
from edge_fsdil.store.config import Config, read_config
from edge_fsdil.store.home import Home


def doctor(
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Also build every engine, and check its outputs and gradients.")
    ] = False,
    backbone: Annotated[
        str | None, typer.Option("--backbone", help="For --self-test. Default: the home's, else CLIP's.")
    ] = None,
    image_size: options.ImageSize = None,
    home: options.Home = None,
    as_json: options.Json = False,
    engine: options.Engine = None,
    precision: options.Precision = None,
    device_config: options.DeviceConfig = None,
) -> None:
    """Check this device and name each cure. The report holds no passwords, so it can go into a bug tracker."""
    from edge_fsdil.measure.doctor import Finding, examine

    findings = []
    try:
        config = read_config(Home(home).path, **options.engine_flags(engine, precision, device_config))
    except EdgeFsdilError as error:
        config = Config()
        findings.append(Finding("settings", "problem", error.cause, error.next_step))
    findings += examine(Home(home), config)
    if self_test:
        from edge_fsdil.measure.benchmark import home_backbone
        from edge_fsdil.measure.self_test import self_test as test_engines
        from edge_fsdil.model.backbones import obtain_backbone

        try:
            findings += test_engines(obtain_backbone(*home_backbone(home, backbone, image_size)), config)
        except EdgeFsdilError as error:
            findings.append(Finding("self-test", "problem", error.cause, error.next_step))
    is_healthy = all(finding.level != "problem" for finding in findings)
    if as_json:
        emit({"ok": is_healthy, "findings": findings})
    else:
        for finding in findings:
            say(f"{finding.level:8} {finding.check}: {finding.detail}")
            if finding.cure:
                say(f"{'':8} → {finding.cure}")
    if not is_healthy:
        raise typer.Exit(1)
