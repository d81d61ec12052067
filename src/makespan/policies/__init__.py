"""The built-in policies, and loading any policy by name."""

from makespan.policies.loading import BUILT_IN, DEFAULT_POLICY, load_policy

__all__ = ["BUILT_IN", "DEFAULT_POLICY", "load_policy"]
