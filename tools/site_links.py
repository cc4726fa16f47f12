"""A MkDocs hook. The site holds docs/ alone, so a link to another part of the checkout is shown as its text."""

import re


def on_page_markdown(markdown, page, **_):
    way_out = re.escape("../" * (1 + page.file.src_uri.count("/")))
    return re.sub(rf"\[([^\]]+)\]\({way_out}[^)]*\)", r"\1", markdown)
