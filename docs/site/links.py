"""A MkDocs hook. Pages may link to source files, which the site does not hold, so there such a link is plain text."""

import posixpath
import re
from typing import Any

_LINK = re.compile(r"\[([^\]]+)\]\((\.\./[^)]+)\)")


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    def for_the_site(link: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(posixpath.dirname(page.file.src_uri), link[2]))
        if not path.startswith("../"):
            return link[0]
        name = f"`{path.removeprefix('../')}`"
        return name if link[1] == name else f"{link[1]} ({name})"

    return _LINK.sub(for_the_site, markdown)
