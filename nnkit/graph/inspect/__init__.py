"""A network as text or a picture, and what happens inside a run."""
