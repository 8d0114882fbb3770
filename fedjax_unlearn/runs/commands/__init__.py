"""What each command does with an opened run."""
