"""MkDocs hooks that make a site of pages that are written to be read in the repository.

MkDocs knows only docs/. These add the other files that the manual links to, and mend the links.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
# Each maps a path in the repository to its page on the site.
PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
LISTINGS = {"LICENSE": "license.md"} | {
    f"examples/{path.name}": f"example-{path.name}.md" for path in ROOT.glob("examples/*.*")
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the README and the like as pages, and each example as a listing."""
    for path, name in PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / path)))
    for path, name in LISTINGS.items():
        text = f"# {path}\n\n```\n{(ROOT / path).read_text()}```\n"
        files.append(
            File.generated(config, name, content=text, inclusion=InclusionLevel.NOT_IN_NAV)
        )
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Point links at the site's pages, and cut ```sh run to ```sh, which MkDocs understands."""
    folder = "" if page.file.src_uri in PAGES.values() else "docs"

    def on_site(link: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(folder, link[1]))
        return "](" + (PAGES | LISTINGS).get(path, path.removeprefix("docs/"))

    markdown = re.sub(r"\]\((?!https://)([^)#]+)", on_site, markdown)
    return re.sub(r"^(```\w+) .*", r"\1", markdown, flags=re.M)
