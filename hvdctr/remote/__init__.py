"""The agent that runs on nodes and inside containers.

It is sent over the connection as source text, so it keeps to the standard library of Python 3.6, uses relative
imports, and imports nothing else of hvdctr.
"""
