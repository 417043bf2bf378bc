"""TLS and metadata. Secrets are read where they are used, and are kept out of every message."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from migload.common.errors import BadInput
from migload.load.job import Access

if TYPE_CHECKING:
    import ssl

# OpenSSL's X509_V_ERR codes: the wrong host name or IP address; not yet valid, or expired.
_WRONG_NAME, _WRONG_DATE = (62, 64), (9, 10)


def metadata(access: Access) -> list[tuple[str, str]]:
    headers = []
    for key, (text, variable) in access.headers.items():
        if variable and not _secret(variable):
            raise BadInput(f"The header '{key}' needs the environment variable {variable}. Set it.")
        value = text + (_secret(variable) if variable else "")
        if not re.fullmatch(r"[ -~]*", value):
            raise BadInput(
                f"The header '{key}' holds characters that a header cannot carry. Use printable ASCII."
            )
        headers.append((key, value))
    return headers


def redact(text: str, *accesses: Access) -> str:
    """A server may quote our token in its error."""
    variables = {variable for access in accesses for _, variable in access.headers.values() if variable}
    # The longest first, as one token may be a part of another.
    for variable in sorted(filter(_secret, variables), key=lambda name: -len(_secret(name))):
        text = text.replace(_secret(variable), f"${{{variable}}}")
    return text


def token_advice(url: str) -> str:
    entry = f'{{url: "{url}", metadata: {{authorization: "Bearer ${{TOKEN}}"}}}}'
    return f"Give it its token under the scenario's 'endpoints', like {entry}."


def _secret(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def trusted_roots(access: Access) -> str:
    """The file of the CAs to trust: the user's, or else Mozilla's. gRPC's own variable replaces those."""
    import certifi

    return access.ca or os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH") or certifi.where()


def tls_context(access: Access, alpn: str) -> "ssl.SSLContext":
    """Only this loads OpenSSL into an engine."""
    import ssl

    roots = trusted_roots(access)
    for path in (roots, access.cert, access.key):
        read_pem(path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols([alpn])
    # The user's CA may be an intermediate one.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(roots)
    except ssl.SSLError as error:
        raise BadInput(f"{roots} holds no certificate. Give 'ca' the certificate of the CA.") from error
    try:
        if access.cert:
            # With no password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(access.cert, access.key, password="")
    except ssl.SSLError as error:
        raise BadInput(
            f"{access.key} is not the key of {access.cert}, or it has a password. "
            "Give a certificate and its own key, without a password."
        ) from error
    return context


def certificate_fix(error: "ssl.SSLCertVerificationError") -> str:
    if error.verify_code in _WRONG_NAME:
        return "Put the name that the certificate is for in 'server_name' under 'tls'."
    if error.verify_code in _WRONG_DATE:
        return "Renew it, or correct this machine's clock."
    return "It was not signed by a CA that migload trusts. Give the right CA's file as 'ca' under 'tls'."


def read_pem(path: str | None) -> bytes | None:
    try:
        content = Path(path).read_bytes() if path else None
    except OSError as error:
        raise BadInput(
            f"Cannot read {path}: {error.strerror}. Every Locust worker needs this file."
        ) from error
    if content is not None and b"-----BEGIN" not in content:
        raise BadInput(f"{path} is not a PEM file. Convert it with openssl.")
    return content
