"""Tokens from weights."""
