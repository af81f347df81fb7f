"""What bench needs of this package. It is outside the promises to users."""

from opstrata.kernels._launch_settings import Table, as_dict, tables_used

__all__ = ["Table", "as_dict", "tables_used"]
