"""Which frames of which nodes a call computes. It sees no data."""
