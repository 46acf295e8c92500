"""Runs a study that gin describes: arms, tasks, sizes and seeds, to tables and plots."""
