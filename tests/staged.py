"""The real outputs of a home or a site, in this process, with states that the test gives in place of a frame loop."""

import json
import shutil
import time

import tomlkit

from edge_fsdil import Prediction, Reading
from edge_fsdil.outputs.subscribers import Subscribers
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.teaching.commands import ViewCommands
from edge_fsdil.watching.frame_loop import FrameLoop
from edge_fsdil.watching.states import State
from services import Subscriber


def write_site(folder, views, home=None, **settings):
    """`views` gives each one's classifier, whose home is a copy of `home`."""
    folder.mkdir(exist_ok=True)
    for classifier in set(views.values()):
        if home and not (folder / classifier).exists():
            shutil.copytree(home, folder / classifier)
    entries = {name: {"camera": "yard", "classifier": classifier} for name, classifier in views.items()}
    document = settings | {"cameras": {"yard": {"source": "http://127.0.0.1:9/"}}, "views": entries}
    (folder / "next.toml").write_text(tomlkit.dumps(document))
    (folder / "next.toml").replace(folder / "site.toml")
    return folder


class Staged:
    def __init__(self, folder, **settings):
        self._loop = FrameLoop(SiteFolder(folder, settings))  # which is never started
        self.table = self._loop.table

    def show(self, label, *views, available=True):
        self.table.follow()
        found = Prediction(label, label, 0.9, 1, {label: 0.9}, None, None) if label else None
        for view in map(self.table.setup.views.get, views or self.table.setup.views):
            names = view.name, view.camera, view.classifier
            self.table.record(
                Reading(*names, "", time.time(), 1, State(label, available), prediction=found, latency_ms=5)
            )

    def __enter__(self):
        self.outputs = Subscribers(self.table, ViewCommands(self._loop))
        return self

    def __exit__(self, *exception):
        self.outputs.close()


class Listener(Subscriber):
    """Also every message, in order."""

    def __init__(self, broker):
        self.messages = []

        def hear(client, userdata, message):
            self.messages.append((message.topic, message.payload))
            self.latest[message.topic] = message.payload

        super().__init__(broker, lambda client: client.message_callback_add("#", hear))

    def kept(self, start):
        found = dict(self.latest).items()
        return {
            topic: payload for topic, payload in found if payload and topic.startswith(start) and "/claim" not in topic
        }

    def entities(self):
        return {entity["name"]: entity for entity in map(json.loads, self.kept("homeassistant/").values())}
