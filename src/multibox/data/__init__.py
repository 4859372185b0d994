"""Detection datasets: reading, repairing, splitting, merging and writing."""
