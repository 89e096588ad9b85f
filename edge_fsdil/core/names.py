"""Names of classes, domains, cameras and views: any alphabet, compared without regard to case or Unicode form."""

import unicodedata
from collections.abc import Iterable

from natsort import natsort_keygen

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.limits import MAX_CLASSES, MAX_NAME_LENGTH

_UNPRINTABLE = {"Cc", "Cs", "Zl", "Zp"}
_by_numbers = natsort_keygen()


def clean_name(name: str, kind: str) -> str:
    cleaned = " ".join(unicodedata.normalize("NFC", name).split())
    if not cleaned:
        raise EdgeFsdilError(f"A {kind} name is empty.", f"Give every {kind} a name.")
    if len(cleaned) > MAX_NAME_LENGTH:
        raise EdgeFsdilError(
            f"The {kind} name {cleaned[:40]!r}… is longer than {MAX_NAME_LENGTH} characters.", "Shorten it."
        )
    if printable(cleaned) != cleaned:
        raise EdgeFsdilError(f"The {kind} name {cleaned!r} holds a control character.", "Use printable text.")
    return cleaned


def name_key(name: str) -> str:
    """Equal for names that a person would call the same."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def name_order(name: str) -> tuple[object, str]:
    """As a person would sort: 2 comes before 10."""
    return _by_numbers(name_key(name)), name


def distinct_names(names: Iterable[str]) -> list[str]:
    """Each in its first spelling."""
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(name_key(name), name)
    return list(first.values())


def find_name(name: str, known: Iterable[str], kind: str) -> str:
    """The known name that a person means by this one."""
    known = list(known)
    for candidate in known:
        if name_key(candidate) == name_key(name):
            return candidate
    raise EdgeFsdilError(
        f"There is no {kind} {name!r}.", f"Name one of {quoted(known)}." if known else f"Add a {kind} first."
    )


def clean_class_names(names: Iterable[str]) -> list[str]:
    cleaned: dict[str, str] = {}
    for name in (clean_name(name, "class") for name in names):
        if name_key(name) in cleaned:
            raise EdgeFsdilError(f"The class {name!r} is given twice.", "Give each class its own name.")
        cleaned[name_key(name)] = name
    if not 1 <= len(cleaned) <= MAX_CLASSES:
        raise EdgeFsdilError(
            f"A classifier needs 1 to {MAX_CLASSES} classes, and this one would have {len(cleaned)}.",
            "Give one class for each state, such as open and closed, or only one for what is normal.",
        )
    return list(cleaned.values())


def refuse_reserved(*new_classes: str) -> None:
    """Classes that were given such a name earlier keep it."""
    for name in new_classes:
        if name_key(name) in ("unknown", "unavailable"):
            raise EdgeFsdilError(f"{name!r} is what a view says when it cannot tell.", "Give the class another name.")


def printable(text: str) -> str:
    """The text with control characters spelled out, so that it cannot drive a terminal."""
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in _UNPRINTABLE else char for char in text)


def quoted(names: Iterable[str], most: int = 12) -> str:
    listed = [repr(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
