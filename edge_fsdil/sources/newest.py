"""A one-item mailbox between threads: slow readers skip, and writers never wait."""

import threading
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Newest(Generic[Item]):
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._item: Item | None = None
        self.closed = False

    @property
    def item(self) -> Item | None:
        return self._item

    def put(self, item: Item | None) -> None:
        with self._changed:
            self._item = item
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def after(self, seen: Item | None, timeout: float) -> Item | None:
        """The newest item once it is not `seen`; None if there is none in time."""

        def unseen() -> bool:
            return self._item is not None and self._item is not seen

        with self._changed:
            self._changed.wait_for(lambda: self.closed or unseen(), timeout)
            return self._item if unseen() else None
