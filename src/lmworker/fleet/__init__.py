"""Running many workers, and seeing what they do."""
