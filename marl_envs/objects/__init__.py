"""The library's only way to look inside a user's objects. It is internal, but open to the adapters.

- `places` lists where an object keeps its values, and walks from one object to the next.
- `code` reads the names that a function uses, and follows them to globals and class attributes.
- `snapshot` records what those places hold, compares them later, and puts them back.
- `iterators` recognises the iterators that no snapshot covers, and gives a trial stand-ins for them.
- `generators` reads and writes the state of a random generator.

A search changes nothing. Each caller chooses where to start, where to stop, and how to spell a path in saved state.
"""
