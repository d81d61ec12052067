"""`makespan run` as an application for `spark-submit`. Run as a module, it prints its own path."""

import runpy
import sys

if __name__ == "__main__":
    if __spec__ is not None:
        print(__file__)
    else:
        sys.argv.insert(1, "run")
        runpy.run_module("makespan", run_name="__main__")
