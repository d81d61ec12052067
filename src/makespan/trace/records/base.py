"""What all journal records share."""

from typing import ClassVar

import msgspec


class Record(msgspec.Struct, omit_defaults=True, gc=False):
    """A row of the journal. Fields that end in `_ns` are Unix times on the clock of `process`, unless
    their documentation calls them a duration. What was not measured is None.
    """

    table: ClassVar[str]


def doc(description: str) -> msgspec.Meta:
    """A column's documentation, for use in `Annotated`."""
    return msgspec.Meta(description=description)
