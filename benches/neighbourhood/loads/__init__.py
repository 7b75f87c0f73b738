"""The loads, in a file for each kind. Every file here is imported; `..load` says how to add one."""
