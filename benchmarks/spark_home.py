"""A Spark that keeps its files in a scratch folder, stays on loopback and starts quickly."""

import importlib.util
import sys
from pathlib import Path

_QUICK_START = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


def spark_environment(folder: Path, *, quick_start: bool = True) -> dict[str, str]:
    """`local-cluster` writes under SPARK_HOME, so that becomes a folder of links to the installed one."""
    installed = Path(importlib.util.find_spec("pyspark").origin).parent
    home = folder / "spark-home"
    (home / "conf").mkdir(parents=True)
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(installed / name)
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.local.dir": folder,
        "spark.sql.warehouse.dir": folder / "warehouse",
    }
    if quick_start:
        settings |= {f"spark.{role}.extraJavaOptions": _QUICK_START for role in ("driver", "executor")}
    (home / "conf/spark-defaults.conf").write_text("".join(f"{k} {v}\n" for k, v in settings.items()))
    return {"SPARK_HOME": str(home), "SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
