"""What verify and bench share: choosing calls, child processes, files, and the command's shell.

The whole package is internal. Programs use its work through `opstrata.verify` and `opstrata.bench`.
"""
