"""From expressions or a file's nodes to a checked topology, with the width of every node."""
