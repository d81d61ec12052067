"""The scheduler service: sockets, limits and the clock around the pure core."""
