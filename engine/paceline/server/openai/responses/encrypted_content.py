"""A reasoning item's `encrypted_content`, in which a client that stores nothing hands the reasoning back.

It is encoded, and not encrypted: the same item shows the text in `content`, so there is nothing to hide.
With no key, any replica can read it, also after a restart.
"""

from base64 import b64decode, b64encode

from paceline.frontend.params import RequestError

_PREFIX = "paceline-1:"


def pack_reasoning(text: str) -> str:
    return _PREFIX + b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Return the reasoning, or "" if another provider wrote `packed`."""
    if not packed.startswith(_PREFIX):
        return ""
    try:
        return b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise RequestError("A reasoning item's encrypted_content is damaged.", "input") from None
