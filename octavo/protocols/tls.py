"""Checks certificates up front. Given bad ones, a server would only say that it cannot bind."""

import ssl

from octavo.engine.errors import ConfigError


def check_tls(label: str, certfile: str | None, keyfile: str | None, ca: str | None = None) -> None:
    if certfile is None:
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certfile, keyfile, password=b"")
        if ca:
            context.load_verify_locations(ca)
    except OSError as error:
        files = ", ".join(path for path in (certfile, keyfile, ca) if path)
        raise ConfigError(f"{label} cannot use {files} for TLS: {error}") from None
