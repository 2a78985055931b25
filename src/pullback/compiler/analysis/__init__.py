"""Analyses that several compiler passes use."""
