"""MkDocs hooks that add the pages which are not files of docs/.

Those are the README, the changelog, the reference, and each source file or folder that a page links
to. So the same links work in the repository and on the site.
"""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
MOVED = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}

CODE_OR_LINK = re.compile(r"^```.*?^```|`[^`\n]*`|\]\((?!https?:)([^)#\s]+)", re.M | re.S)
REFERENCE_ROW = re.compile(r"^\| `(pyobjpreserve[\w.]*)`", re.M)
# A section's title, or else a comment at the margin and the declarations under it.
HEADER_PART = re.compile(
    r"^/\* ---- (?P<title>[^\n]*) ---- \*/$"
    r"|(?:^/\*(?P<comment>(?:(?!\*/).)*)\*/\n)?"
    r"(?P<code>^(?:POBJ_API [^;]*;"
    r"|(?:typedef )?(?:struct|enum)[^\n;]*\{.*?\}[ \w]*;"
    r"|typedef [^;]*;"
    r"|\#define POBJ_(?!API )(?:[^\n]*\\\n)*[^\n]*))",
    re.M | re.S,
)


def header_page(text: str) -> Iterator[str]:
    def prose(comment: str) -> str:
        plain = re.sub(r"^ \*( |$)", "", comment, flags=re.M).strip()
        return re.sub(r"\*?\b(pobj|POBJ)_\w+(\(\))?|\*\w+", r"`\g<0>`", plain)

    opening, _, rest = text.removeprefix("/*").partition("*/")
    yield from ("# pyobjpreserve.h", prose(opening), "## Objects and statuses")
    for part in HEADER_PART.finditer(rest):
        if part["title"]:
            yield f"## {part['title']}"
            continue
        code = part["code"]
        if code.startswith("POBJ_API "):
            code = code.removeprefix("POBJ_API ").replace("\n" + " " * len("POBJ_API "), "\n")
        elif macro := re.match(r"#define \w+\(.*?\)", code):
            code = macro[0]
        # The name that has parameters, or else the first one.
        line = code.partition("\n")[0]
        name = (re.findall(r"(\w+)\)?\(", line) or re.findall(r"(?i)pobj_\w+", code))[0]
        if name.endswith("_") or re.fullmatch(r"typedef struct \w+ \w+;", code):
            continue
        yield f"### `{name}`" + (" and others" if code.startswith("enum") else "")
        yield from (f"```c\n{code}\n```", prose(part["comment"] or ""))


def source_page(path: Path) -> Iterator[str]:
    """Show a file, or the sources in a folder."""
    yield from ("---\nsearch:\n  exclude: true\n---", f"# {path.relative_to(ROOT)}")
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file == path or file.suffix in (".c", ".h", ".md", ".py", ".toml"):
            yield f"## `{file.relative_to(path)}`" if file != path else ""
            yield f"````{file.suffix[1:]}\n{file.read_text(encoding='utf-8')}````"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    added = {"site.css": (ROOT / "website" / "site.css").read_text(encoding="utf-8")}

    def relink(match: re.Match[str], folder: Path) -> str:
        if not match[1] or not (target := (folder / match[1]).resolve()).exists():
            return match[0]  # MkDocs reports a link that leads nowhere
        if target.is_relative_to(DOCS):
            return f"]({target.relative_to(DOCS).as_posix()}"
        if target in MOVED:
            return f"]({MOVED[target]}"
        name = f"source/{'-'.join(target.relative_to(ROOT).parts).lstrip('.')}.md"
        added[name] = "\n\n".join(source_page(target))
        return f"]({name}"

    for path, name in (MOVED | {page: page.name for page in DOCS.glob("*.md")}).items():
        text = path.read_text(encoding="utf-8")
        text = CODE_OR_LINK.sub(partial(relink, folder=path.parent), text)
        # A table on GitHub needs a bar in code to be escaped, and here the backslash would show.
        added[name] = re.sub(r"^\|.*", lambda row: row[0].replace(r"\|", "|"), text, flags=re.M)

    for name in REFERENCE_ROW.findall(added["reference.md"]):
        if name.endswith(".h"):
            header = (ROOT / "c" / "include" / name).read_text(encoding="utf-8")
            added[f"reference/{name}.md"] = "\n\n".join(header_page(header))
        else:
            added[f"reference/{name}.md"] = f"::: {name}"
    added["reference.md"] = REFERENCE_ROW.sub(r"| [`\1`](reference/\1.md)", added["reference.md"])

    for name, content in added.items():
        if original := files.get_file_from_path(name):
            files.remove(original)
        files.append(File.generated(config, name, content=content))
    return files
