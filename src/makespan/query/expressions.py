"""Which expressions give the same answer on parts of the data. What is not listed here does not."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import polars as pl

from makespan.query import dsl

Tree = Any
"""An expression as Polars serialises it."""


def _names(text: str, family: str = "") -> set[str]:
    return {family + name for name in text.split()}


_ROW_FUNCTIONS = (
    _names(
        "Abs Negate FillNull Clip Floor Ceil Round RoundSF Log Log1p Exp Sign Coalesce Atan2 AsStruct "
        "SumHorizontal MinHorizontal MaxHorizontal MeanHorizontal Replace ReplaceStrict"
    )
    | _names("Generic Sqrt Cbrt", "Pow.")
    | _names("Sin Cos Tan ArcSin ArcCos ArcTan Sinh Cosh Tanh Degrees Radians", "Trigonometry.")
    | _names(
        "IsNull IsNotNull IsNan IsNotNan IsFinite IsInfinite Not IsBetween IsIn IsClose "
        "AllHorizontal AnyHorizontal",
        "Boolean.",
    )
    | _names(
        "Contains ContainsAny StartsWith EndsWith Slice Head Tail Replace Uppercase Lowercase Titlecase "
        "LenChars LenBytes StripChars StripCharsStart StripCharsEnd StripPrefix StripSuffix Split SplitExact "
        "SplitN Extract ExtractAll CountMatches Find ToInteger Format ConcatHorizontal PadStart PadEnd ZFill "
        "Reverse Strptime",
        "StringExpr.",
    )
    | _names(
        "Year IsoYear Quarter Month Week WeekDay Day OrdinalDay Hour Minute Second Millisecond Microsecond "
        "Nanosecond Date Time Datetime Duration DatetimeFunction Truncate Round OffsetBy MonthStart MonthEnd "
        "ToString TimeStamp CastTimeUnit ConvertTimeZone ReplaceTimeZone TotalDays TotalHours TotalMinutes "
        "TotalSeconds TotalMilliseconds IsLeapYear",
        "TemporalExpr.",
    )
    | _names("Concat Length Get Contains Sum Min Max Mean Join Slice", "ListExpr.")
    | _names("FieldByName", "StructExpr.")
)
_ROW_KINDS = _names("Column Selector Literal BinaryExpr Cast Ternary Alias KeepName RenameAlias")
# Inside `agg`, these see one group's rows and nothing else.
_GROUP_NAMES = _names(
    "Len Filter Sort SortBy Slice Gather Unique DropNulls DropNans NullCount Shift Reverse Diff Quantile "
    "TopK Product ArgMin ArgMax CumSum CumMin CumMax CumCount Skew Kurtosis Boolean.Any Boolean.All "
    "StringExpr.ConcatVertical Correlation.method"
) | _names(
    "Sum Mean Min Max Count NUnique First Last FirstNonNull LastNonNull Median Std Var Implode", "Agg."
)
_EXPRESSION_FIELDS = (
    "input",
    "expr",
    "left",
    "right",
    "predicate",
    "truthy",
    "falsy",
    "by",
    "offset",
    "length",
    "idx",
)
_MERGES: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "Len": pl.Expr.sum,
    "NullCount": pl.Expr.sum,
    "Agg.Count": pl.Expr.sum,
    "Agg.Sum": pl.Expr.sum,
    "Agg.Min": pl.Expr.min,
    "Agg.Max": pl.Expr.max,
    "Agg.First": pl.Expr.first,
    "Agg.Last": pl.Expr.last,
    "Boolean.Any": pl.Expr.any,
    "Boolean.All": pl.Expr.all,
}


class Unsafe(Exception):
    """A step needs all rows in one place. The message says why."""


def variant(tagged: Any) -> tuple[str, Any]:
    return (tagged, None) if isinstance(tagged, str) else next(iter(tagged.items()))


def _name(tree: Tree) -> str:
    kind, body = variant(tree)
    if kind == "Agg":
        return f"Agg.{variant(body)[0]}"
    if kind != "Function":
        return kind
    function, options = variant(body["function"])
    is_family = function.endswith("Expr") or function in ("Boolean", "Pow", "Trigonometry", "Correlation")
    return f"{function}.{variant(options)[0]}" if is_family else function


def _map_children(tree: Tree, change: Callable[[Tree], Tree]) -> Tree:
    """For the listed kinds of expression only."""
    kind, body = variant(tree)

    def in_fields(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {
            name: [change(item) for item in value] if isinstance(value, list) else change(value)
            for name, value in fields.items()
            if name in _EXPRESSION_FIELDS
        }

    def in_body(body: Any) -> Any:
        if isinstance(body, list):
            return [change(body[0]), *body[1:]]
        return (
            in_fields(body) if isinstance(body, dict) and body.keys() & _EXPRESSION_FIELDS else change(body)
        )

    if kind in ("Column", "Selector", "Literal", "Len"):
        return tree
    if kind == "Agg":
        aggregation, argument = variant(body)
        return {kind: {aggregation: in_body(argument)}}
    return {kind: in_body(body)}


def _children(tree: Tree) -> list[Tree]:
    children: list[Tree] = []
    _map_children(tree, children.append)
    return children


def _descendants(tree: Tree) -> Iterator[Tree]:
    yield tree
    for child in _children(tree):
        yield from _descendants(child)


def require_listed(tree: Tree, *, in_group: bool = False) -> None:
    for part in _descendants(tree):
        name, body = _name(part), variant(part)[1]
        if name == "AnonymousFunction":
            raise Unsafe("it calls a Python function")
        if name == "Literal" and variant(body)[0] not in ("Dyn", "Scalar"):
            raise Unsafe("it lines a Series up with the rows")
        if name == "StringExpr.Strptime" and body["function"]["StringExpr"]["Strptime"][1]["format"] is None:
            raise Unsafe("it infers a date format from the first rows; give `format`")
        if not (name in _ROW_KINDS or name in _ROW_FUNCTIONS or (in_group and name in _GROUP_NAMES)):
            raise Unsafe(f"{name} is not known to work on a part of the rows")


def require_row_wise(tree: Tree, schema: pl.Schema) -> None:
    """Each row's value depends on that row alone."""
    require_listed(tree)
    meta = dsl.to_expression(tree).meta
    if not meta.is_row_separable(schema=schema):
        raise Unsafe("Polars does not call one of its expressions row separable")


def follows_rows(tree: Tree, schema: pl.Schema) -> bool:
    """Whether a row-wise expression gives a value for each row, rather than a scalar or no column."""
    expression = dsl.to_expression(tree)
    return (
        expression.meta.is_length_preserving(schema=schema)
        and not expression.meta.is_scalar(schema=schema)
        and bool(output_schema(expression, schema))
    )


def output_schema(expression: pl.Expr, schema: pl.Schema) -> pl.Schema:
    return pl.LazyFrame(schema=schema).select(expression).collect_schema()


def expand(tree: Tree, schema: pl.Schema, keys: Sequence[pl.Expr] = ()) -> list[Tree]:
    """One expression for each output of a listed one, which may aggregate the groups of `keys`."""
    selectors = [part for part in _descendants(tree) if _name(part) == "Selector"]
    if not selectors:
        return [tree]
    # Some selectors pass over a group's keys and some do not, so Polars is asked.
    chosen, empty = dsl.to_expression(selectors[0]).name.prefix(_CHOSEN_MARK), pl.LazyFrame(schema=schema)
    names = (empty.group_by(keys).agg(chosen) if keys else empty.select(chosen)).collect_schema().names()
    columns = [name.removeprefix(_CHOSEN_MARK) for name in names[len(keys) :]]
    # A horizontal function takes all of a selector's columns at once.
    folds = any(_name(part).endswith("Horizontal") or _name(part) in _FOLDING for part in _descendants(tree))
    if len(selectors) > 1 or folds:
        raise Unsafe("its columns are chosen by selectors that cannot be told apart")

    def with_column(part: Tree, column: str) -> Tree:
        if _name(part) == "Selector":
            return {"Column": column}
        return _map_children(part, lambda child: with_column(child, column))

    return [with_column(tree, column) for column in columns]


_CHOSEN_MARK = "__makespan_chosen_"
_FOLDING = ("Coalesce", "AsStruct", "ListExpr.Concat", "StringExpr.Format")


class Aggregation:
    """Splits aggregates into a part for each rank and a part that merges the ranks' results."""

    def __init__(self, schema: pl.Schema, *, grouped: bool) -> None:
        self._schema = schema
        self._grouped = grouped
        self.partials: list[pl.Expr] = []

    def merged(self, tree: Tree) -> Tree:
        name = _name(tree)
        if name in _MERGES or name == "Agg.Mean":
            return dsl.from_expression(self._merge(tree, name))
        if name in ("Column", "Selector") or not (name in _ROW_KINDS or name in _ROW_FUNCTIONS):
            raise Unsafe(f"{name} cannot be computed from partial results")
        if name in ("KeepName", "RenameAlias"):
            return self.merged(*_children(tree))
        return _map_children(tree, self.merged)

    def _merge(self, tree: Tree, name: str) -> pl.Expr:
        whole = dsl.to_expression(tree)
        (dtype,) = output_schema(whole, self._schema).dtypes()
        for argument in _children(tree):
            filtered = _name(argument) == "Filter"
            for part in _children(argument) if filtered else [argument]:
                require_row_wise(part, self._schema)
                if not follows_rows(part, self._schema):
                    raise Unsafe("it aggregates a constant")
            # A rank without rows would offer a null.
            if name in ("Agg.First", "Agg.Last") and (filtered or not self._grouped):
                raise Unsafe(f"{name} depends on which ranks have rows")
        if name == "Agg.Mean":
            values = dsl.to_expression(*_children(tree))
            (value_type,) = output_schema(values, self._schema).dtypes()
            if not (dtype.is_float() and (value_type.is_numeric() or value_type == pl.Boolean)):
                raise Unsafe(f"the mean of {value_type} cannot be computed from partial results")
            total = self._partial(values.cast(pl.Float64).sum()).sum()
            count = self._partial(values.count().cast(pl.Float64)).sum()
            return pl.when(count > 0).then(total / count).cast(dtype)
        if dtype.is_nested() or dtype == pl.Null or _has_special_nulls(tree):
            raise Unsafe(f"this {name} cannot be computed from partial results")
        return _MERGES[name](self._partial(whole))

    def _partial(self, expression: pl.Expr) -> pl.Expr:
        name = f"__makespan_partial_{len(self.partials)}"
        self.partials.append(expression.alias(name))
        return pl.col(name)


def _has_special_nulls(tree: Tree) -> bool:
    kind, body = variant(tree)
    if kind == "Len":
        return False
    options = variant(body if kind == "Agg" else variant(body["function"])[1] or "")[1]
    return isinstance(options, dict) and (
        options.get("propagate_nans") or options.get("ignore_nulls") is False
    )


def hashable_as(*dtypes: pl.DataType) -> pl.DataType | None:
    """A type in which keys that Polars calls equal have equal hashes in every process."""
    if all(dtype.base_type() in (pl.String, pl.Categorical, pl.Enum) for dtype in dtypes):
        return pl.String()
    if all(dtype.is_float() for dtype in dtypes):
        return pl.Float64()
    first = dtypes[0]
    if all(dtype == first for dtype in dtypes):
        plain = first.is_numeric() or first.is_temporal() or first in (pl.Boolean, pl.Binary)
        return first if plain else None
    return pl.Int128() if all(dtype.is_integer() and dtype != pl.UInt128 for dtype in dtypes) else None


def hash_keys(keys: list[tuple[pl.Expr, pl.DataType]]) -> pl.Expr:
    combined = pl.lit(0, pl.UInt64)
    for seed, (key, dtype) in enumerate(keys):
        value = key.cast(dtype)
        # All NaNs are one key, and so are both zeros.
        special = value.is_null() | value.is_nan() | (value == 0) if dtype.is_float() else value.is_null()
        combined ^= pl.when(special).then(pl.lit(0, pl.UInt64)).otherwise(value.hash(seed))
    return combined
