"""Estimates of run time, result size and memory, and their history between runs."""

from makespan.predict.estimator import Estimator, FunctionEstimate
from makespan.predict.history import History

__all__ = ["Estimator", "FunctionEstimate", "History"]
