"""The backward regions of one graph, with their islands and exits."""
