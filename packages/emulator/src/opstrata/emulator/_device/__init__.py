"""Be a GPU to torch.

A "cuda" tensor is a CPU tensor whose storage is listed in `storages`. A function mode, in `calls`,
sees each torch call. `placement` decides where it runs, and `execution` runs it and lists its
results. `cuda` stands in for the functions of torch.cuda, and `install` turns it all on.
"""
