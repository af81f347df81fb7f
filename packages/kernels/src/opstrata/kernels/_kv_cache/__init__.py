from opstrata.kernels._kv_cache import inputs as inputs
from opstrata.kernels._kv_cache.op import write_fp8_kv_cache, write_kv_cache

__all__ = ["write_fp8_kv_cache", "write_kv_cache"]
