"""Options for outgoing requests."""

DEFAULT_TIMEOUT = 30


def request_options(url, timeout=None):
    if not url.startswith(("http://", "https://")):
        raise ValueError("url must be http or https")
    if timeout is not None and timeout < 0:
        raise ValueError("timeout must not be negative")
    return {"url": url, "timeout": timeout or DEFAULT_TIMEOUT}
