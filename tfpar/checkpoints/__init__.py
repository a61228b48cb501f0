"""What a run is, its files, and their formats."""
