"""The checks that are made before a job starts."""
