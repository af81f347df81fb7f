"""Be a GPU to torch.

native/ is a CUDA backend over host memory: an allocator, streams, generators, and for each op a
kernel that runs the CPU's. ops/ says where CUDA differs from that. The other files stand in for the
bindings below torch.cuda, and `install` turns it all on. torch has no public way to do any of this,
so this folder and `_inductor` use its private names.
"""
