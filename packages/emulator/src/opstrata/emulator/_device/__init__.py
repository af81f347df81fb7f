"""Be a GPU to torch.

A "cuda" tensor is a CPU tensor whose storage is listed in `storages`. A function mode, in `calls`,
keeps that list and answers for such tensors, and `cuda` stands in for the functions of torch.cuda.
"""
