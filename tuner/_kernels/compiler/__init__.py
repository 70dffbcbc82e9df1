"""From a template to a cubin and the compiler's report on it. None of this needs a GPU."""
