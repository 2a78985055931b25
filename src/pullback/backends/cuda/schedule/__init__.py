"""Scheduling passes that bind the iterations of each stage to GPU threads."""
