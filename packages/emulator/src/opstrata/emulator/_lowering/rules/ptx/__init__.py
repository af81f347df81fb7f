"""What single instructions of PTX do, and the few of AMD's that kernels inline.

Approximate instructions, such as `ex2.approx`, give the nearest result.
"""
