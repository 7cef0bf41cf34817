"""A graph as plain data, and what is known of its ops. Nothing here changes a graph."""
