"""Sharded weights and optimizer state: ZeRO, FSDP and tensor parallelism."""
