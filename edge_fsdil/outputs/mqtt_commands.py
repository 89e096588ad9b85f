"""Obeying commands from the broker: look now, pause, correct, and set a reading."""

import json
import logging
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from paho.mqtt.client import MQTTMessage

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.limits import MAX_NAME_LENGTH, MAX_VIEWS
from edge_fsdil.core.names import printable
from edge_fsdil.meters.digits import number_of
from edge_fsdil.meters.meters import Meters
from edge_fsdil.outputs.broker import Broker, topic_level
from edge_fsdil.outputs.device import Device
from edge_fsdil.teaching.commands import ViewCommands
from edge_fsdil.watching.states import Row, StateTable

_COMMANDS = ("views/+/look", "views/+/pause", "views/+/correct", "readings/+/look", "readings/+/set")
_TEACHING = ("correct", "set")
_SWITCH = {"on": True, "true": True, "1": True, "off": False, "false": False, "0": False}
_MOST_BYTES = 4 * MAX_NAME_LENGTH

log = logging.getLogger(__name__)


class CommandListener:
    """One after another, in a thread of its own, so that a correction holds up no state."""

    def __init__(
        self,
        broker: Broker,
        device: Device,
        table: StateTable,
        commands: ViewCommands,
        meters: Meters,
        has_name: Callable[[], bool],
    ) -> None:
        """`has_name` is false once another device has turned out to own the topics."""
        self._broker, self._device, self._table = broker, device, table
        self._commands, self._meters, self._has_name = commands, meters, has_name
        self._waiting, self._is_closing = queue.Queue[MQTTMessage | None](2 * MAX_VIEWS), False
        for pattern in _COMMANDS:
            broker.subscribe(device.topic(pattern), self._hear)
        self._thread = threading.Thread(target=self._run, name="commands", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closing = True
        with suppress(queue.Full):
            self._waiting.put_nowait(None)
        self._thread.join(3)

    def _hear(self, message: MQTTMessage) -> None:
        try:
            if message.retain:  # it is of unknown age, and would come again with every connection
                raise EdgeFsdilError("A retained command is never obeyed.", "Clear it, and send it without retain.")
            if len(message.payload) > _MOST_BYTES:
                raise EdgeFsdilError(f"A command has at most {_MOST_BYTES} bytes.", "Send a word, a class or a number.")
            if message.payload:  # an empty one clears what was retained
                self._waiting.put_nowait(message)
        except queue.Full:
            self._refuse(message.topic, EdgeFsdilError("Too many commands are waiting.", "Send fewer."))
        except EdgeFsdilError as error:
            self._refuse(message.topic, error)

    def _run(self) -> None:
        while (message := self._waiting.get()) and not self._is_closing:
            try:
                if self._has_name():
                    self._obey(message.topic, message.payload.decode(errors="replace").strip())
            except EdgeFsdilError as error:
                self._refuse(message.topic, error)
            except Exception:  # the next command must still be heard
                log.exception("The command %s failed.", printable(message.topic))

    def _obey(self, topic: str, text: str) -> None:
        self._table.follow()
        setup, (kind, level, verb) = self._table.setup, topic.split("/")[2:]
        if verb in _TEACHING and not setup.config.mqtt_teach:
            raise EdgeFsdilError("Commands that teach are off.", "Allow them with the setting `mqtt_teach = true`.")
        if kind == "readings":
            reading, meter = self._meters.choose(_named(level, setup.readings))
            if verb == "set":
                self._meters.set(reading, number_of(text, meter))
            else:
                self._look(topic, meter.views)
            return
        view = setup.view(_named(level, setup.views)).name
        if verb == "look":
            self._look(topic, [view])
        elif verb == "correct":
            done = self._commands.correct(view, text)
            log.info("Corrected %r to %r over MQTT, as version %d.", view, done.label, done.version)
        elif text.lower() in _SWITCH:
            self._commands.set_paused(view, _SWITCH[text.lower()])
        else:
            raise EdgeFsdilError(f"{text[:40]!r} is neither ON nor OFF.", "Send ON to pause, and OFF to resume.")

    def _look(self, topic: str, views: Iterable[str]) -> None:
        with self._table.lock:  # so that they share one frame
            for view in views:
                self._commands.look_now(view).add_done_callback(partial(self._check_answer, topic))

    def _check_answer(self, topic: str, answer: "Future[Row]") -> None:
        if isinstance(error := answer.exception(), EdgeFsdilError):
            self._refuse(topic, error)

    def _refuse(self, topic: str, error: EdgeFsdilError) -> None:
        log.warning("The command %s was not carried out. %s", printable(topic[:200]), error)
        refusal = {"command": topic[:200], "error": error.cause, "next_step": error.next_step}
        self._broker.client.publish(self._device.topic("error"), json.dumps(refusal))


def _named(level: str, names: Iterable[str]) -> str:
    """The name that a topic's level stands for. It may also be spelled out."""
    return next((name for name in names if topic_level(name) == level), level)
