"""Getting a job's output to a reader who may be slow or stopped."""
