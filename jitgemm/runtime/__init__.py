"""`parallel_for` and its worker threads, scratch memory, and the process-wide state."""
