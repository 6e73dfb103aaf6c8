"""Records one real step of unmodified Python code as a graph of tensor operations, and compiles it.

`trace.trace_step` records the step, and `program.Program` turns the record into a graph that `kernels.Library`
compiles. `guard.StateGuard` checks that the Python values built into the graph still hold, and `graphs.GraphCache`
keeps a graph for each state of them. The package is internal, and knows a simulator only through an `engine.Engine`.
"""
