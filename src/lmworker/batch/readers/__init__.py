"""A reader for each kind of table, and one for JSON."""
