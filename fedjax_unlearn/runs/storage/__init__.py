"""A run's files: the store, its manifest and ledger, checkpoints, history and metrics."""
