# HANDOVER: edge_fsdil.cameras.scene
# Its Position takes no Setup, so each call changes as it does below.
from edge_fsdil.cameras import scene
from edge_fsdil.site.config import Setup


class Position(scene.Position):
    def __init__(self, setup: Setup, camera: str, is_live: bool = True) -> None:
        super().__init__(setup.scene(camera), camera, is_live)

    def watch(self, setup: Setup, camera: str, may_begin: bool) -> None:  # type: ignore[override]
        super().watch(setup.scene(camera), camera, bool(setup.views_of(camera)), may_begin)
