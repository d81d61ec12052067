"""How history recognises a call: by its function's name and a digest of its small arguments."""

import enum
import hashlib
import itertools
import os
from collections.abc import Mapping, Sequence

_MAX_TEXT_LENGTH = 1024
_MAX_ITEMS = 32
_MAX_DEPTH = 3


def function_key(module: str | None, qualified_name: str, program: str) -> str:
    """Two programs' `__main__.load` are different functions."""
    if module in (None, "__main__", "__mp_main__"):
        module = program.removesuffix(".py")
    return f"{module}.{qualified_name}"


def fingerprint(args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    """Equal in every process and run. Large values count by their size, and other objects by their type."""
    if not (args or kwargs):
        return ""
    try:
        text = ",".join([_describe(value, _MAX_DEPTH) for value in args[:_MAX_ITEMS]])
        for name in sorted(kwargs)[:_MAX_ITEMS]:
            text += f",{name}={_describe(kwargs[name], _MAX_DEPTH)}"
    except Exception:  # a proxy class, say, whose `__module__` is no text
        return ""
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def _describe(value: object, depth: int) -> str:
    """Runs no code of the user's: only exact built-in types are looked into."""
    kind = type(value)
    if kind is int:
        return hex(value)  # type: ignore[arg-type]
    if kind is float or kind is bool or kind is range or value is None:
        return repr(value)
    if type(value) is str or type(value) is bytes:
        return repr(value) if len(value) <= _MAX_TEXT_LENGTH else f"text{len(value).bit_length()}"
    if type(value) is list or type(value) is tuple:
        items = value[:_MAX_ITEMS] if depth else ()
        return f"[{len(value)}:{','.join([_describe(item, depth - 1) for item in items])}]"
    if type(value) is dict:
        pairs = list(itertools.islice(value.items(), _MAX_ITEMS if depth else 0))
        described = [f"{_describe(key, 0)}:{_describe(item, depth - 1)}" for key, item in pairs]
        return f"{{{len(value)}:{','.join(described)}}}"
    if kind.__module__.startswith("pathlib") and isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if kind.__module__ == "numpy" and hasattr(value, "shape"):
        return repr(value) if value.shape == () else f"array{value.shape}"
    if kind.__module__ == "datetime" and kind.__name__ in ("date", "datetime", "timedelta"):
        return str(value)
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value._name_}"  # type: ignore[attr-defined]
    if depth and isinstance(getattr(kind, "__dataclass_fields__", None), dict) and kind.__dictoffset__:
        return kind.__name__ + _describe(object.__getattribute__(value, "__dict__"), depth)
    return kind.__name__
