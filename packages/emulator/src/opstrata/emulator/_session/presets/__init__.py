"""The built-in presets. Each is listed in `BUILT_IN`, in ../preset_files.py."""
