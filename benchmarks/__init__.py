"""Measurements that are run by hand. No test depends on a timing."""
