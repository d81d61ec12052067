"""The vocabulary that every layer shares: events, decisions, job settings and the policy protocol."""
