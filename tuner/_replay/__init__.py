"""Works out on a CPU the very bits that a kernel gives. It shares no code with the templates."""
