"""Random forests from which rows can be deleted exactly.

  fit      Fit a forest to a table, and report its held-out accuracy.
  delete   Delete rows, or all rows of some clients.
  add      Add the rows of a table.
  predict  Write class probabilities for a table.
  verify   Refit from scratch, and show that the hashes agree.

forest ACTION --help lists an action's flags.
"""

ACTIONS = ("fit", "delete", "add", "predict", "verify")
