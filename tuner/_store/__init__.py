"""The SQLite database of trials and winners."""
