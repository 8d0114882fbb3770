"""From a data set to a `Federation`: who takes part, who joins, and whose rows are erased."""
