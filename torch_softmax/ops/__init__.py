"""The autograd Function, the custom operator, and the dispatch and planning of a call."""
