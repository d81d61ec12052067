"""Tables and columns, and how a journal record's class becomes one."""

import functools
import importlib
import pkgutil
from dataclasses import dataclass

import msgspec
from msgspec import inspect

from makespan.trace import records
from makespan.trace.records.base import Record


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    doc: str
    # As JSON. The journal leaves out a value that equals it.
    default: str | None = None
    required: bool = False

    @property
    def is_time(self) -> bool:
        return self.name.endswith("_ns") and self.type == "BIGINT" and "duration" not in self.doc.lower()


@dataclass(frozen=True)
class Table:
    name: str
    doc: str
    columns: tuple[Column, ...]

    def column(self, name: str) -> Column:
        return next(column for column in self.columns if column.name == name)


def quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@functools.cache
def journal_tables() -> dict[str, Table]:
    """One for each record class in `makespan.trace.records`."""
    tables = {}
    for module_info in pkgutil.iter_modules(records.__path__):
        module = importlib.import_module(f"{records.__name__}.{module_info.name}")
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, Record) and hasattr(value, "table"):
                tables[value.table] = _describe(value)
    return tables


def _describe(record: type[Record]) -> Table:
    info = inspect.type_info(record)
    assert isinstance(info, inspect.StructType)
    summary = " ".join((record.__doc__ or "").partition("\n\n")[0].split())
    return Table(record.table, summary, tuple(map(_column, info.fields)))


def _column(field: inspect.Field) -> Column:
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    return Column(
        field.encode_name,
        _sql_type(field.type),
        _description(field.type),
        None if default is None or default is msgspec.NODEFAULT else msgspec.json.encode(default).decode(),
        field.required and not _is_optional(field.type),
    )


def _description(kind: inspect.Type) -> str:
    if isinstance(kind, inspect.UnionType):
        return max(map(_description, kind.types))
    if isinstance(kind, inspect.Metadata):
        return str((kind.extra_json_schema or {}).get("description", ""))
    return ""


def _is_optional(kind: inspect.Type) -> bool:
    if isinstance(kind, inspect.Metadata):
        return _is_optional(kind.type)
    return isinstance(kind, inspect.AnyType) or (isinstance(kind, inspect.UnionType) and kind.includes_none)


def _sql_type(kind: inspect.Type) -> str:
    match kind:
        case inspect.Metadata():
            return _sql_type(kind.type)
        case inspect.UnionType():
            types = {_sql_type(each) for each in kind.types if not isinstance(each, inspect.NoneType)}
            return "DOUBLE" if types == {"BIGINT", "DOUBLE"} else types.pop() if len(types) == 1 else "JSON"
        case inspect.BoolType():
            return "BOOLEAN"
        case inspect.IntType():
            return "BIGINT"
        case inspect.FloatType():
            return "DOUBLE"
        case inspect.StrType():
            return "VARCHAR"
        case inspect.LiteralType():
            return "BIGINT" if isinstance(kind.values[0], int) else "VARCHAR"
        case inspect.CollectionType():
            return f"{_sql_type(kind.item_type)}[]"
        case inspect.DictType():
            return f"MAP(VARCHAR, {_sql_type(kind.value_type)})"
        case inspect.StructType() if not kind.array_like:
            fields = (f"{quote_name(field.encode_name)} {_sql_type(field.type)}" for field in kind.fields)
            return f"STRUCT({', '.join(fields)})"
    return "JSON"
