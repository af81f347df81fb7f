"""What torch.distributed needs in order to run on the emulated GPU."""
