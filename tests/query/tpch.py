"""The 22 TPC-H queries with the specification's validation parameters, and data from tpchgen-cli."""

import subprocess
import sys
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import polars as pl
from polars import col as c
from polars.testing import assert_frame_equal

from tests.query.support import recording

TABLES = ("part", "supplier", "partsupp", "customer", "orders", "lineitem", "nation", "region")
VOLUME = c.l_extendedprice * (1 - c.l_discount)
QUERIES = {}


def generate(folder, scale):
    generator = Path(sys.executable).with_name("tpchgen-cli")
    options = ["-s", str(scale), "--output-dir", str(folder), "--row-group-bytes", "100000"]
    subprocess.run([generator, "parquet", *options], check=True, capture_output=True)


def build(number, folder):
    return QUERIES[number](
        SimpleNamespace(**{name: pl.scan_parquet(f"{folder}/{name}.parquet") for name in TABLES})
    )


def check(engine, folder, numbers=range(1, 23)):
    """Compare with plain Polars. Returns, for each query, why any part of it was not partitioned."""
    reasons = {}
    for number in numbers:
        expected = build(number, folder).collect()
        with recording() as records:
            result = build(number, folder).collect(engine=engine)
        assert_frame_equal(result, expected, rel_tol=1e-9)
        assert expected.height > 0, number
        assert records.total("sent_bytes") == records.total("received_bytes") > 0, (number, records.reasons())
        reasons[number] = records.reasons()
    return reasons


def query(function):
    QUERIES[int(function.__name__[1:])] = function


def join(left, right, left_on, right_on, how="inner"):
    return left.join(right, left_on=left_on, right_on=right_on, how=how, coalesce=False)


def within(column, start, stop):
    return column.is_between(start, stop, closed="left")


def nations_of(t, region):
    return join(t.nation, t.region, "n_regionkey", "r_regionkey").filter(c.r_name == region)


def suppliers_in(t, nation):
    return join(t.supplier, t.nation, "s_nationkey", "n_nationkey").filter(c.n_name == nation)


@query
def q1(t):
    return (
        t.lineitem.filter(c.l_shipdate <= date(1998, 9, 2))
        .group_by("l_returnflag", "l_linestatus")
        .agg(
            sum_qty=c.l_quantity.sum(),
            sum_base_price=c.l_extendedprice.sum(),
            sum_disc_price=VOLUME.sum(),
            sum_charge=(VOLUME * (1 + c.l_tax)).sum(),
            avg_qty=c.l_quantity.mean(),
            avg_price=c.l_extendedprice.mean(),
            avg_disc=c.l_discount.mean(),
            count_order=pl.len(),
        )
        .sort("l_returnflag", "l_linestatus")
    )


@query
def q2(t):
    suppliers = join(t.supplier, nations_of(t, "EUROPE"), "s_nationkey", "n_nationkey")
    offers = join(
        join(t.partsupp, suppliers, "ps_suppkey", "s_suppkey"), t.part, "ps_partkey", "p_partkey"
    ).filter(c.p_size == 15, c.p_type.str.ends_with("BRASS"))
    cheapest = offers.group_by("p_partkey").agg(c.ps_supplycost.min())
    return (
        offers.join(cheapest, on=["p_partkey", "ps_supplycost"])
        .select("s_acctbal", "s_name", "n_name", "p_partkey", "p_mfgr", "s_address", "s_phone", "s_comment")
        .sort("s_acctbal", "n_name", "s_name", "p_partkey", descending=[True, False, False, False])
        .head(100)
    )


@query
def q3(t):
    day = date(1995, 3, 15)
    return (
        join(join(t.customer, t.orders, "c_custkey", "o_custkey"), t.lineitem, "o_orderkey", "l_orderkey")
        .filter(c.c_mktsegment == "BUILDING", c.o_orderdate < day, c.l_shipdate > day)
        .group_by("l_orderkey", "o_orderdate", "o_shippriority")
        .agg(revenue=VOLUME.sum())
        .sort("revenue", "o_orderdate", descending=[True, False])
        .head(10)
    )


@query
def q4(t):
    late = t.lineitem.filter(c.l_commitdate < c.l_receiptdate)
    return (
        join(t.orders, late, "o_orderkey", "l_orderkey", "semi")
        .filter(within(c.o_orderdate, date(1993, 7, 1), date(1993, 10, 1)))
        .group_by("o_orderpriority")
        .agg(order_count=pl.len())
        .sort("o_orderpriority")
    )


@query
def q5(t):
    customers = join(t.customer, nations_of(t, "ASIA"), "c_nationkey", "n_nationkey")
    lines = join(join(customers, t.orders, "c_custkey", "o_custkey"), t.lineitem, "o_orderkey", "l_orderkey")
    return (
        join(lines, t.supplier, ["l_suppkey", "c_nationkey"], ["s_suppkey", "s_nationkey"])
        .filter(within(c.o_orderdate, date(1994, 1, 1), date(1995, 1, 1)))
        .group_by("n_name")
        .agg(revenue=VOLUME.sum())
        .sort("revenue", descending=True)
    )


@query
def q6(t):
    return t.lineitem.filter(
        within(c.l_shipdate, date(1994, 1, 1), date(1995, 1, 1)),
        (c.l_discount * 100).is_between(5, 7),
        c.l_quantity < 24,
    ).select(revenue=(c.l_extendedprice * c.l_discount).sum())


@query
def q7(t):
    nations = t.nation.filter(c.n_name.is_in(["FRANCE", "GERMANY"]))
    suppliers = join(t.supplier, nations, "s_nationkey", "n_nationkey").select(
        "s_suppkey", supp_nation="n_name"
    )
    customers = join(t.customer, nations, "c_nationkey", "n_nationkey").select(
        "c_custkey", cust_nation="n_name"
    )
    orders = join(t.orders, customers, "o_custkey", "c_custkey")
    return (
        join(join(t.lineitem, suppliers, "l_suppkey", "s_suppkey"), orders, "l_orderkey", "o_orderkey")
        .filter(c.supp_nation != c.cust_nation, within(c.l_shipdate, date(1995, 1, 1), date(1997, 1, 1)))
        .group_by("supp_nation", "cust_nation", l_year=c.l_shipdate.dt.year())
        .agg(revenue=VOLUME.sum())
        .sort("supp_nation", "cust_nation", "l_year")
    )


@query
def q8(t):
    customers = join(t.customer, nations_of(t, "AMERICA"), "c_nationkey", "n_nationkey").select("c_custkey")
    suppliers = join(t.supplier, t.nation, "s_nationkey", "n_nationkey")
    lines = join(join(t.lineitem, t.part, "l_partkey", "p_partkey"), suppliers, "l_suppkey", "s_suppkey")
    volume = VOLUME.cast(pl.Float64)
    return (
        join(lines, join(t.orders, customers, "o_custkey", "c_custkey"), "l_orderkey", "o_orderkey")
        .filter(
            c.p_type == "ECONOMY ANODIZED STEEL", within(c.o_orderdate, date(1995, 1, 1), date(1997, 1, 1))
        )
        .group_by(o_year=c.o_orderdate.dt.year())
        .agg(mkt_share=pl.when(c.n_name == "BRAZIL").then(volume).otherwise(0).sum() / volume.sum())
        .sort("o_year")
    )


@query
def q9(t):
    lines = join(t.lineitem, t.part, "l_partkey", "p_partkey")
    lines = join(lines, t.partsupp, ["l_partkey", "l_suppkey"], ["ps_partkey", "ps_suppkey"])
    lines = join(lines, join(t.supplier, t.nation, "s_nationkey", "n_nationkey"), "l_suppkey", "s_suppkey")
    return (
        join(lines, t.orders, "l_orderkey", "o_orderkey")
        .filter(c.p_name.str.contains("green"))
        .group_by(nation=c.n_name, o_year=c.o_orderdate.dt.year())
        .agg(sum_profit=(VOLUME - c.ps_supplycost * c.l_quantity).sum())
        .sort("nation", "o_year", descending=[False, True])
    )


@query
def q10(t):
    lines = join(join(t.customer, t.orders, "c_custkey", "o_custkey"), t.lineitem, "o_orderkey", "l_orderkey")
    return (
        join(lines, t.nation, "c_nationkey", "n_nationkey")
        .filter(within(c.o_orderdate, date(1993, 10, 1), date(1994, 1, 1)), c.l_returnflag == "R")
        .group_by("c_custkey", "c_name", "c_acctbal", "c_phone", "n_name", "c_address", "c_comment")
        .agg(revenue=VOLUME.sum())
        .sort("revenue", descending=True)
        .head(20)
    )


@query
def q11(t):
    stock = join(t.partsupp, suppliers_in(t, "GERMANY"), "ps_suppkey", "s_suppkey")
    value = (c.ps_supplycost * c.ps_availqty).sum()
    return (
        stock.group_by("ps_partkey")
        .agg(value=value)
        .join(stock.select(total=value), how="cross")
        .filter(c.value * 10_000 > c.total)
        .drop("total")
        .sort("value", "ps_partkey", descending=True)
    )


@query
def q12(t):
    urgent = c.o_orderpriority.is_in(["1-URGENT", "2-HIGH"])
    return (
        join(t.orders, t.lineitem, "o_orderkey", "l_orderkey")
        .filter(
            c.l_shipmode.is_in(["MAIL", "SHIP"]),
            c.l_commitdate < c.l_receiptdate,
            c.l_shipdate < c.l_commitdate,
        )
        .filter(within(c.l_receiptdate, date(1994, 1, 1), date(1995, 1, 1)))
        .group_by("l_shipmode")
        .agg(high_line_count=urgent.sum(), low_line_count=(~urgent).sum())
        .sort("l_shipmode")
    )


@query
def q13(t):
    orders = t.orders.filter(~c.o_comment.str.contains("special.*requests"))
    return (
        join(t.customer, orders, "c_custkey", "o_custkey", "left")
        .group_by("c_custkey")
        .agg(c_count=c.o_orderkey.count())
        .group_by("c_count")
        .agg(custdist=pl.len())
        .sort("custdist", "c_count", descending=True)
    )


@query
def q14(t):
    volume = VOLUME.cast(pl.Float64)
    return (
        join(t.lineitem, t.part, "l_partkey", "p_partkey")
        .filter(within(c.l_shipdate, date(1995, 9, 1), date(1995, 10, 1)))
        .select(promo_revenue=100 * volume.filter(c.p_type.str.starts_with("PROMO")).sum() / volume.sum())
    )


@query
def q15(t):
    quarter = t.lineitem.filter(within(c.l_shipdate, date(1996, 1, 1), date(1996, 4, 1)))
    revenue = quarter.group_by("l_suppkey").agg(total_revenue=VOLUME.sum())
    best = revenue.join(revenue.select(c.total_revenue.max()), on="total_revenue")
    return (
        join(t.supplier, best, "s_suppkey", "l_suppkey")
        .select("s_suppkey", "s_name", "s_address", "s_phone", "total_revenue")
        .sort("s_suppkey")
    )


@query
def q16(t):
    complained_of = t.supplier.filter(c.s_comment.str.contains("Customer.*Complaints"))
    return (
        join(
            join(t.partsupp, t.part, "ps_partkey", "p_partkey"),
            complained_of,
            "ps_suppkey",
            "s_suppkey",
            "anti",
        )
        .filter(c.p_brand != "Brand#45", ~c.p_type.str.starts_with("MEDIUM POLISHED"))
        .filter(c.p_size.is_in([49, 14, 23, 45, 19, 3, 36, 9]))
        .group_by("p_brand", "p_type", "p_size")
        .agg(supplier_cnt=c.ps_suppkey.n_unique())
        .sort("supplier_cnt", "p_brand", "p_type", "p_size", descending=[True, False, False, False])
    )


@query
def q17(t):
    parts = t.part.filter(c.p_brand == "Brand#23", c.p_container == "MED BOX")
    lines = join(t.lineitem, parts, "l_partkey", "p_partkey")
    return (
        lines.join(lines.group_by("p_partkey").agg(small=0.2 * c.l_quantity.mean()), on="p_partkey")
        .filter(c.l_quantity.cast(pl.Float64) < c.small)
        .select(avg_yearly=c.l_extendedprice.sum() / 7)
    )


@query
def q18(t):
    large = t.lineitem.group_by("l_orderkey").agg(quantity=c.l_quantity.sum()).filter(c.quantity > 300)
    orders = join(
        join(t.orders, large, "o_orderkey", "l_orderkey", "semi"), t.customer, "o_custkey", "c_custkey"
    )
    return (
        join(orders, t.lineitem, "o_orderkey", "l_orderkey")
        .group_by("c_name", "c_custkey", "o_orderkey", "o_orderdate", "o_totalprice")
        .agg(c.l_quantity.sum())
        .sort("o_totalprice", "o_orderdate", descending=[True, False])
        .head(100)
    )


@query
def q19(t):
    def offer(brand, size, containers, least, largest):
        return (
            (c.p_brand == brand)
            & c.p_container.is_in([f"{size} {container}" for container in containers.split()])
            & c.l_quantity.is_between(least, least + 10)
            & c.p_size.is_between(1, largest)
        )

    return (
        join(t.lineitem, t.part, "l_partkey", "p_partkey")
        .filter(c.l_shipmode.is_in(["AIR", "AIR REG"]), c.l_shipinstruct == "DELIVER IN PERSON")
        .filter(
            offer("Brand#12", "SM", "CASE BOX PACK PKG", 1, 5)
            | offer("Brand#23", "MED", "BAG BOX PKG PACK", 10, 10)
            | offer("Brand#34", "LG", "CASE BOX PACK PKG", 20, 15)
        )
        .select(revenue=VOLUME.sum())
    )


@query
def q20(t):
    year = t.lineitem.filter(within(c.l_shipdate, date(1994, 1, 1), date(1995, 1, 1)))
    shipped = year.group_by("l_partkey", "l_suppkey").agg(c.l_quantity.sum())
    stock = join(
        t.partsupp, t.part.filter(c.p_name.str.starts_with("forest")), "ps_partkey", "p_partkey", "semi"
    )
    excess = join(stock, shipped, ["ps_partkey", "ps_suppkey"], ["l_partkey", "l_suppkey"]).filter(
        c.ps_availqty * 2 > c.l_quantity
    )
    suppliers = join(suppliers_in(t, "CANADA"), excess, "s_suppkey", "ps_suppkey", "semi")
    return suppliers.select("s_name", "s_address").sort("s_name")


@query
def q21(t):
    late = t.lineitem.filter(c.l_receiptdate > c.l_commitdate)
    shared = t.lineitem.group_by("l_orderkey").agg(n=c.l_suppkey.n_unique()).filter(c.n > 1)
    one_late = late.group_by("l_orderkey").agg(n=c.l_suppkey.n_unique()).filter(c.n == 1)
    waits = late.join(shared, on="l_orderkey", how="semi").join(one_late, on="l_orderkey", how="semi")
    return (
        join(
            join(waits, suppliers_in(t, "SAUDI ARABIA"), "l_suppkey", "s_suppkey"),
            t.orders,
            "l_orderkey",
            "o_orderkey",
        )
        .filter(c.o_orderstatus == "F")
        .group_by("s_name")
        .agg(numwait=pl.len())
        .sort("numwait", "s_name", descending=[True, False])
        .head(100)
    )


@query
def q22(t):
    customers = t.customer.with_columns(cntrycode=c.c_phone.str.slice(0, 2)).filter(
        c.cntrycode.is_in(["13", "31", "23", "29", "30", "18", "17"])
    )
    return (
        join(customers, t.orders, "c_custkey", "o_custkey", "anti")
        .join(customers.filter(c.c_acctbal > 0).select(average=c.c_acctbal.mean()), how="cross")
        .filter(c.c_acctbal.cast(pl.Float64) > c.average)
        .group_by("cntrycode")
        .agg(numcust=pl.len(), totacctbal=c.c_acctbal.sum())
        .sort("cntrycode")
    )
