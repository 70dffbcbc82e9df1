"""What can be worked out about a problem or a stored result, with no GPU."""
