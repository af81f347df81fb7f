"""Gather the pages of the site in build/docs.

They are the manual, the README, a page of API reference for each package, and each file that the
manual links to. The manual is written to be read in the repository, so its links are rewritten.
"""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent
DESTINATION = ROOT / "build" / "docs"
# Each package's page also shows these public modules of it.
SUBMODULES = {
    "core": [],
    "platforms": ["vllm", "sglang", "tokenspeed"],
    "signatures": [],
    "emulator": [],
    "verify": ["pytest_plugin"],
    "kernels": [],
    "bench": [],
}
LINK_OUT_OF_DOCS = re.compile(r"\]\(\.\./([^)#]+)\)")


def manual() -> dict[str, str]:
    """Each page's text by its name, with links relative to docs/."""
    pages = {page.name: page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md")}
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    readme = re.sub(r"\]\((?!https?:|#)", "](../", readme)
    return {**pages, "index.md": readme.replace("](../docs/", "](")}


def source_page(path: str) -> str:
    language = "python" if path.endswith(".py") else "text"
    return f"# {path}\n\n````{language}\n{(ROOT / path).read_text(encoding='utf-8')}````\n"


def api_page(package: str) -> str:
    parts = [f"# opstrata.{package}", f"::: opstrata.{package}"]
    for module in SUBMODULES[package]:
        parts.append(f"::: opstrata.{package}.{module}\n    options: {{show_root_heading: true}}")
    return "\n\n".join(parts)


def main() -> None:
    pages = {f"api/{package}.md": api_page(package) for package in SUBMODULES}
    for name, text in manual().items():
        pages[name] = LINK_OUT_OF_DOCS.sub(r"](source/\1.md)", text)
        for path in LINK_OUT_OF_DOCS.findall(text):
            pages[f"source/{path}.md"] = source_page(path)
    shutil.rmtree(DESTINATION, ignore_errors=True)
    for name, text in pages.items():
        (DESTINATION / name).parent.mkdir(parents=True, exist_ok=True)
        (DESTINATION / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
