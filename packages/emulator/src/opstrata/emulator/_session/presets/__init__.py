"""The built-in presets. Each is listed in `BUILT_IN`, in ../presetting/files.py."""
