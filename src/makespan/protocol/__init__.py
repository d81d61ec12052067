"""Wire formats, without sockets."""
