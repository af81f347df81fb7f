"""What torch.distributed needs in order to run on the emulated GPU.

A c10d op comes to `kernels`. `collectives` spells it as calls, each a set of pieces that the ranks
trade. `lanes` puts those on a stream, and `exchange` runs one: `world` tells the other ranks of it
over the `wire`, `terms` holds them to it, and the `carrier` moves its bytes. Other backends than
NCCL's run their own calls, in `host`.
"""
