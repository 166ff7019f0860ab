"""Generators: a recipe goes in, a trace comes out."""
