"""The page's files. Only those listed here at start are ever served."""

import functools
from pathlib import Path

_STATIC = Path(__file__).with_name("static")
CONTENT_TYPES = {".js": "text/javascript", ".css": "text/css", ".LICENSE": "text/plain"}


@functools.cache
def assets() -> dict[str, Path]:
    """By their path under /static/."""
    paths = sorted(path for path in _STATIC.rglob("*") if path.suffix in CONTENT_TYPES)
    return {path.relative_to(_STATIC).as_posix(): path for path in paths}


def names_ending(suffix: str) -> list[str]:
    """The page's own style comes first, so that the others can override it."""
    return sorted((name for name in assets() if name.endswith(suffix)), key=lambda name: name != "style.css")


def page(head: str) -> str:
    return (_STATIC / "index.html").read_text("utf-8").replace("<!-- assets -->", head)


def served_page() -> str:
    tags = [f'<link rel="stylesheet" href="static/{name}">' for name in names_ending(".css")]
    # All at once, rather than one round trip for each level of imports.
    tags += [f'<link rel="modulepreload" href="static/{name}">' for name in names_ending(".js")]
    return page("\n".join([*tags, '<script type="module" src="static/app.js"></script>']))
