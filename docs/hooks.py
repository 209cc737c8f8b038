"""MkDocs hooks that let the site use the links that work on a git host.

README.md becomes the front page. A file outside docs/ that a page links to is published as plain text.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
RELATIVE_LINK = re.compile(r"\[([^\[\]]*)\]\(([\w./-]+)(#[\w.-]*)?\)")


def on_files(files: Files, config: MkDocsConfig) -> None:
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    for page in files.documentation_pages():
        page.content_string = _with_site_links(page, files, config)


def _with_site_links(page: File, files: Files, config: MkDocsConfig) -> str:
    source_folder, site_folder = Path(str(page.abs_src_path)).parent, (DOCS / page.src_uri).parent

    def rewrite(link: re.Match[str]) -> str:
        text, target, anchor = link[1], (source_folder / link[2]).resolve(), link[3] or ""
        if not target.exists():
            return link[0]  # MkDocs reports it
        if target.is_dir():
            return text
        if not target.is_relative_to(DOCS):
            uri = f"repository/{target.relative_to(ROOT).as_posix()}.txt"
            if files.get_file_from_path(uri) is None:
                files.append(File.generated(config, uri, abs_src_path=str(target)))
            target, anchor = DOCS / uri, ""
        return f"[{text}]({Path(os.path.relpath(target, site_folder)).as_posix()}{anchor})"

    return RELATIVE_LINK.sub(rewrite, page.content_string)
