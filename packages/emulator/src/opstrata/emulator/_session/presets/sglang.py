"""What SGLang needs in place of its compiled extensions."""

from opstrata.emulator._session.preset import Preset

preset = Preset(extensions=["sgl_kernel"])
