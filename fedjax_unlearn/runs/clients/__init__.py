"""From a data set to a `Federation`: who takes part, and under which encoder."""
