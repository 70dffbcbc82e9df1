"""Tunes problems: joins the search, the compiler, the bench and the store, and reports progress."""
