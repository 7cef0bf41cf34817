"""Reads a finished plan, and refuses it unless it is safe.

It takes nothing on trust from the code that made the plan. From the view of the graph and the op
table it works out for itself which power of the scale each tensor would carry, and which writes
follow from a backward op.
"""
