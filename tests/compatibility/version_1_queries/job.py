"""The program whose run lies beside it, recorded with MAKESPAN_LOG_TRACES=1. Never record it again."""

import polars as pl

sales = pl.LazyFrame({"shop": ["a", "b", "a"], "price": [1, 2, 3]})
print(sales.filter(pl.col("price") > 1).group_by("shop").agg(pl.col("price").sum()).collect())
