"""The load check: each part of the fast path is used only once it has been seen to equal the plain one.

It runs on the real device, with the real weights, after sharding. The controller asks for one feature at a time, so
that it knows which one to leave out if the learner crashes.
"""
