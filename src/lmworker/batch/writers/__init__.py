"""A writer for each kind of table. Each has `write(path, table)`, for an `Answered` table."""
