"""Millrace beside other brokers, on the same cores and disk."""
