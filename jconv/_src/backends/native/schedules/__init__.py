"""Cut a problem into tasks that fit the cache, and bring each task's data to its kernel."""
