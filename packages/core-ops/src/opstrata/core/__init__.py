"""Register kernels as torch ops, choose among them, and compile around them."""
