"""The compiled part of a forest: Numba functions over the flat arrays of `layout`.

No kernel allocates or checks bounds. `forest.ensemble` sizes the arrays and is their only caller.
"""
