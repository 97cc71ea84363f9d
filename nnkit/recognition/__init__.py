"""From features to words: the recogniser, its encoder and its streams."""
