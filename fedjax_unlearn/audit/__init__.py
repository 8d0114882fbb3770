"""Evidence of forgetting, from models' outputs alone: measures and plots."""
