"""What the two image-classification recipes share. Start at `training.py`."""
