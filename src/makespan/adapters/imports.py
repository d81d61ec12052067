"""Acts on a library when the program imports it, so that we never import one for it."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from makespan.model.errors import warn_once


def when_imported(module: str, callback: Callable[[], object]) -> Callable[[], None]:
    """Call back once `module` has been imported, or now if it has. Returns a function that cancels."""
    watcher = _Watcher(module, callback)
    if sys.modules.get(module) is not None:
        watcher.fire()
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.cancel


class _Watcher:
    def __init__(self, module: str, callback: Callable[[], object]) -> None:
        self._module = module
        self._callback: Callable[[], object] | None = callback

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = list(sys.meta_path)
        if name != self._module or self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self.fire)  # type: ignore[assignment]
                return spec
        return None

    def fire(self) -> None:
        callback = self._callback
        self.cancel()
        try:
            if callback is not None:
                callback()
        except Exception as error:
            warn_once(self._module, f"cannot attach to {self._module} ({error!r}). The job runs without us.")

    def cancel(self) -> None:
        self._callback = None
        # A new list, since another thread may be importing from the old one.
        with contextlib.suppress(TypeError):
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, then: Callable[[], None]) -> None:
        self._loader = loader
        self._then = then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then()
