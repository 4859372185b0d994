"""Build the manual as a searchable site. A broken link or anchor is an error.

    python scripts/manual/build_site.py

The Markdown pages link to files outside `docs/`, such as the examples. Each of those is converted
to a page in a copy of the docs, and Zensical builds that copy.
"""

import re
import shutil
import subprocess
import sys
from os.path import relpath
from pathlib import Path

import yaml

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
ROOT = SCRIPT_DIRECTORY.parents[1]
DOCS, BUILD = ROOT / "docs", ROOT / "build" / "manual"

_FILE_LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[^)#\s]+")  # the path in `](path#anchor)`
_CODE_SPAN = re.compile(r"`[^`\n]+`")


def get_page_path(file: Path) -> Path:
    """Return the path of a repository file's page, relative to the site root."""
    if file.is_relative_to(DOCS):
        return file.relative_to(DOCS)
    page_path = "repository" / file.relative_to(ROOT)
    return page_path if file.suffix == ".md" else page_path.with_name(f"{page_path.name}.md")


def convert_to_markdown(file: Path) -> str:
    if file.suffix == ".md":
        # GitHub needs `|` escaped in code spans in tables, but the site would show the backslash.
        return _CODE_SPAN.sub(lambda span: span[0].replace(r"\|", "|"), file.read_text("utf-8"))
    if file.is_dir():
        body = "\n".join(f"- `{child.name}`" for child in sorted(file.glob("[!._]*")))
    else:
        body = f"````{file.suffix[1:]}\n{file.read_text('utf-8')}````"
    title = file.relative_to(ROOT).as_posix()
    return f"---\nsearch:\n  exclude: true\n---\n\n# `{title}`\n\n{body}\n"


def copy_page(file: Path, pages_directory: Path) -> None:
    """Write `file` as a page, and recursively each file outside `docs/` that it links to."""
    page_path, external_targets = pages_directory / get_page_path(file), []

    def rewrite_link(link: re.Match[str]) -> str:
        target = (file.parent / link[0]).resolve()
        if not target.exists():
            sys.exit(f"{file.relative_to(ROOT)} links to {link[0]}, which does not exist.")
        if not target.is_relative_to(DOCS):
            external_targets.append(target)
        return Path(relpath(pages_directory / get_page_path(target), page_path.parent)).as_posix()

    content = convert_to_markdown(file)
    page_path.parent.mkdir(parents=True, exist_ok=True)
    page_path.write_text(
        _FILE_LINK.sub(rewrite_link, content) if file.suffix == ".md" else content, "utf-8"
    )
    for target in external_targets:
        if not (pages_directory / get_page_path(target)).exists():
            copy_page(target, pages_directory)


def build_navigation(index: str) -> list[dict[str, object]]:
    """Return a navigation section for each heading in `index` that has a list of links."""
    sections: list[dict[str, object]] = [{"Home": "index.md"}]
    listed_pages = {"index.md"}
    for section in index.split("\n## ")[1:]:
        if links := re.findall(r"^- \[(.+?)\]\((.+?)\)", section, re.MULTILINE):
            sections.append({section.partition("\n")[0]: [{title: page} for title, page in links]})
            listed_pages.update(page for _, page in links)
    if missing := {get_page_path(page).as_posix() for page in DOCS.rglob("*.md")} - listed_pages:
        sys.exit(f"docs/index.md does not list {', '.join(sorted(missing))}.")
    return sections


def main() -> None:
    shutil.rmtree(BUILD, ignore_errors=True)
    pages_directory = shutil.copytree(DOCS, BUILD / "docs")
    shutil.copy(SCRIPT_DIRECTORY / "site.css", pages_directory)
    for page in DOCS.rglob("*.md"):
        copy_page(page, pages_directory)
    nav = {"nav": build_navigation((pages_directory / "index.md").read_text("utf-8"))}
    config = BUILD / "mkdocs.yml"
    config.write_text(
        (SCRIPT_DIRECTORY / "site.yml").read_text("utf-8") + yaml.safe_dump(nav), "utf-8"
    )
    command = [sys.executable, "-m", "zensical", "build", "--strict", "--config-file", config]
    sys.exit(subprocess.run(command).returncode)


if __name__ == "__main__":
    main()
