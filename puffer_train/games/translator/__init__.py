"""Translates a game in Python to a header of the game contract.

It runs through the game's methods as Python would, with every call inlined. What is known by then,
such as constants, sizes and which function a name means, is worked out by Python itself; all else
becomes one C++ statement for each operation, in Python's order. Each module adds a layer to one
class: `flow`, `memory`, `operators`, `sequences`, `objects`, `functions`, `contract`, `calls`,
`expressions`, `statements` and `header`.
"""
