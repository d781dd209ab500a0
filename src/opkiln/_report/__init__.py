"""What `opkiln report` finds."""
