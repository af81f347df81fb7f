"""Workarounds for faults of torch.compile. `Fake.on_trace` enters them through `loading`."""
