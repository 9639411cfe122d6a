"""Settings fit to be shown or uploaded: a reward service's address may hold a password."""

import re
from typing import Any


def without_credentials(url: str) -> str:
    """The address with no user, password or query string."""
    if re.search("[?#].*@", url):  # either a query string holds an @, or a password holds a ? or #
        return f"{url.partition('//')[0]}//…"
    return re.split("[?#]", re.sub("//.*@", "//", url))[0]


def shareable(settings: Any) -> Any:
    if isinstance(settings, dict):
        return {key: shareable(value) for key, value in settings.items()}
    if isinstance(settings, list):
        return [shareable(value) for value in settings]
    is_address = isinstance(settings, str) and settings.startswith(("http://", "https://"))
    return without_credentials(settings) if is_address else settings
