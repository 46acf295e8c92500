"""A list of domains, and whether an address is in one of them."""

import re
import urllib.parse

from pegasus_jax import paths
from pegasus_jax.data.bad_rows import good_rows
from pegasus_jax.data.files import Fields
from pegasus_jax.data.files.reading import read_pipe
from pegasus_jax.errors import require

_HOST = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_ENTRY = re.compile(r"""[^\s,;|"'\[\]]+""")
_LISTED = re.compile(r"(?i)(?:https?://)?(?:\*?\.([^/:@]+)|(?:www\.)?([^/:@]+\.[^/:@]+))/?")


def read_domains(name: paths.PathLike) -> frozenset[str]:
    """A domain on each line, or in a field named `domain`."""
    file = paths.as_path(name)
    require(
        paths.exists(file) and not file.is_dir(), f"--domains {name} is no file. Check the path."
    )
    domains = set()
    with file.open("rb") as content:
        # Under a name without its extension, as a .csv file of domains often has no header.
        records = read_pipe(content, f"{file} (the domain list)", Fields.text("domain", "line"))
        for row in good_rows(records, skip=None):
            for entry in _ENTRY.findall(row.values[0].partition("#")[0]):
                listed = _LISTED.fullmatch(entry)
                domain = host_of(listed[1] or listed[2]) if listed else None
                require(
                    domain is not None,
                    f"{file}, line {row.line}: {entry[:80]!r} is not a domain. Write one such as "
                    "example.org on each line, or in a column named domain.",
                )
                domains.add(str(domain))
    require(bool(domains), f"{file} lists no domain. Write one such as example.org on each line.")
    return frozenset(domains)


def host_of(url: str) -> str | None:
    """In lower-case ASCII. The scheme may be missing."""
    url = url.strip()
    try:
        host = urllib.parse.urlsplit(
            url if re.match(r"([\w+.-]+:)?//", url) else f"//{url}"
        ).hostname
        host = (host or "").rstrip(".").encode("idna").decode()
    except ValueError:
        return None
    return host if _HOST.fullmatch(host) else None


def is_listed(host: str, domains: frozenset[str]) -> bool:
    labels = host.split(".")
    return any(".".join(labels[start:]) in domains for start in range(len(labels)))
