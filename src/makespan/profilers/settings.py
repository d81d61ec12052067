"""The operator's defaults and limits, and the options of one request."""

import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, Literal

import msgspec

from makespan.model.errors import warn_once
from makespan.profilers.errors import ProfilingError

Kind = Literal["stack", "cpu", "memory"]

# The first of each is the built-in default.
FORMATS = {"cpu": ("flamegraph", "raw", "speedscope"), "memory": ("flamegraph", "table")}
FLAGS = {
    "stack": ("native", "subprocesses"),
    "cpu": ("native", "subprocesses", "idle"),
    "memory": ("native", "leaks", "trace_python_allocators"),
}
_ALL_FLAGS = tuple(dict.fromkeys(flag for flags in FLAGS.values() for flag in flags))
_TRUTH = {"1": True, "true": True, "0": False, "false": False}
_PREFIXES = ("MAKESPAN_", "RAY_DASHBOARD_")


class ProfilingSettings(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    enabled: bool = False
    native: bool = False
    subprocesses: bool = False
    idle: bool = False
    leaks: bool = False
    trace_python_allocators: bool = False
    cpu_duration: int = 5
    memory_duration: int = 10
    cpu_format: str = FORMATS["cpu"][0]
    memory_format: str = FORMATS["memory"][0]
    max_duration: int = 60


class Options(msgspec.Struct, frozen=True):
    """One request, with every default filled in."""

    kind: Kind
    duration_s: int = 0
    format: str = "text"
    native: bool = False
    subprocesses: bool = False
    idle: bool = False
    leaks: bool = False
    trace_python_allocators: bool = False


def read_settings(environment: Mapping[str, str], job: ProfilingSettings | None = None) -> ProfilingSettings:
    """Read the variables, and warn of each bad one.

    Given a running job's settings, the variables can change its defaults and lower its maximum, but no more.
    """
    base = job or ProfilingSettings()
    values: dict[str, Any] = {
        flag: _read_flag(environment, f"PROFILING_{flag.upper()}_DEFAULT", getattr(base, flag))
        for flag in _ALL_FLAGS
    }
    values["enabled"] = job.enabled if job else _read_flag(environment, "ENABLE_PROFILING", False)
    maximum = _read_seconds(environment, "PROFILING_MAX_DURATION_S", base.max_duration, None)
    maximum = values["max_duration"] = min(maximum, job.max_duration) if job else maximum
    for kind, formats in FORMATS.items():
        stem = f"PROFILING_{kind.upper()}"
        values[f"{kind}_duration"] = _read_seconds(
            environment, f"{stem}_DURATION_DEFAULT", getattr(base, f"{kind}_duration"), maximum
        )
        name, text = _find(environment, f"{stem}_FORMAT_DEFAULT")
        if text and text not in formats:
            text = _fall_back(name, text, f"one of {', '.join(formats)}", formats[0])
        values[f"{kind}_format"] = text or getattr(base, f"{kind}_format")
    return ProfilingSettings(**values)


def read_options(kind: Kind, parameters: Mapping[str, str], settings: ProfilingSettings) -> Options:
    """Check a request's parameters. Those that it leaves out come from the settings."""
    values: dict[str, Any] = {
        flag: read_flag_parameter(parameters, flag, getattr(settings, flag)) for flag in FLAGS[kind]
    }
    if kind in FORMATS:
        text = parameters.get("duration", str(getattr(settings, f"{kind}_duration")))
        values["duration_s"] = whole_number(text) or 0
        if not 1 <= values["duration_s"] <= settings.max_duration:
            allowed = f"a whole number of seconds from 1 to {settings.max_duration}"
            raise bad_parameter("duration", text, allowed)
        text = values["format"] = parameters.get("format", getattr(settings, f"{kind}_format"))
        if text not in FORMATS[kind]:
            raise bad_parameter("format", text, f"one of {', '.join(FORMATS[kind])}")
    return Options(kind, **values)


def read_flag_parameter(parameters: Mapping[str, str], name: str, default: bool = False) -> bool:
    if (text := parameters.get(name)) is None:
        return default
    if text.lower() not in _TRUTH:
        raise bad_parameter(name, text, "1 or 0 (or true or false)")
    return _TRUTH[text.lower()]


def bad_parameter(name: str, text: str, allowed: str) -> ProfilingError:
    return ProfilingError(f"{name} must be {allowed}, not {text[:40]!r}.", HTTPStatus.BAD_REQUEST)


def whole_number(text: str) -> int | None:
    """Stricter than `int`, which takes spaces, underscores and other scripts' digits."""
    return int(text) if re.fullmatch(r"-?[0-9]{1,100}", text) else None


def _find(environment: Mapping[str, str], suffix: str) -> tuple[str, str]:
    """The variable that counts and its value. An empty one is unset."""
    for prefix in _PREFIXES:
        if text := environment.get(prefix + suffix, "").strip():
            return prefix + suffix, text
    return "", ""


def _read_flag(environment: Mapping[str, str], suffix: str, default: bool) -> bool:
    name, text = _find(environment, suffix)
    if text and text.lower() not in _TRUTH:
        text = _fall_back(name, text, "1 or 0", str(int(default)))
    return _TRUTH[text.lower()] if text else default


def _read_seconds(environment: Mapping[str, str], suffix: str, default: int, maximum: int | None) -> int:
    name, text = _find(environment, suffix)
    given = whole_number(text)
    # The upper bound keeps an operator's "no limit", such as 10**20, within what timers and messages hold.
    seconds = max(1, min(default if given is None else given, maximum or 10**9))
    if text and seconds != given:
        _fall_back(name, text, f"a whole number of seconds from 1 to {maximum or 10**9}", str(seconds))
    return seconds


def _fall_back(name: str, text: str, allowed: str, used: str) -> str:
    warn_once(f"{name}={text}", f"{name} must be {allowed}, not {text[:40]!r}. Using {used}.")
    return used
