"""Fitting a recipe to a real prefix trace."""
