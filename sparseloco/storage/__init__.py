"""Where a run lives: an S3-compatible bucket or a folder, and transfers over signed URLs."""
