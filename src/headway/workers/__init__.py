"""The pool of killable processes that runs the user's code."""
