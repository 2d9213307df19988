"""Join steps into tasks, and choose the tile of a task by its estimated cost."""
