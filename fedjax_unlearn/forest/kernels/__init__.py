"""The compiled part of a forest: Numba functions over the flat arrays of `layout`.

No kernel allocates or checks bounds. `forest.ensemble` sizes the arrays and is their only caller.

The kernels share their names for arguments:

    rows: The training rows, a `RowArrays`. A row is known by its *slot*, its index there.
    trees, tree: All the `Trees`, and the view of one that `tree_at` gives.
    rules: The forest's settings, a `Rules`.
    scratch: The calling thread's working memory, a `Scratch`.
    index: A tree's position in the forest.
    at, node: A node's index in its tree, and its `NODE` record.
    members, batch: The slots of a node's rows, and of the rows that are being added or deleted.
    block: A node's cache of candidate splits, each with its counts of rows.
"""
