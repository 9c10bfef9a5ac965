"""Benchmarks. Each prints what it measured."""
