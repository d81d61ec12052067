"""Replays a recorded run through the real core and policies, to predict other runs."""
