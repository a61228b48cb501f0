"""Checks a machine or cluster, and predicts memory and scaling."""
