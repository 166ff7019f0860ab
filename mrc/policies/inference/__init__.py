"""Policies made for LLM serving."""
