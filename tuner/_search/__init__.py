"""Search spaces, and the choice of what to try next."""
