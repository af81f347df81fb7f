"""What torch.compile needs in order to run on the emulated GPU.

Dynamo, AOTAutograd and Inductor's code generation see a GPU and run as they are. Only what would
load a binary, time one, or keep a result for a real GPU is replaced.
"""
