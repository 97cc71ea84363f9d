"""A schedule as one compiled program, on whole, packed or streamed sequences."""
