"""Code that is sent to other machines: the agent on hosts and in workers, and the program of the pods.

It travels as source text, so it keeps to the standard library of Python 3.6 and to relative imports.
"""
