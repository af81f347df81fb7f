from opstrata.kernels._penalties import inputs as inputs
from opstrata.kernels._penalties.op import apply_penalties, get_token_bin_counts_and_mask

__all__ = ["apply_penalties", "get_token_bin_counts_and_mask"]
