"""An adapter's connection to the service: batching, heartbeat and fallback."""
