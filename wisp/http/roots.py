"""Which servers a client trusts. This needs the standard library alone, so that every client can use it."""

import ssl


def tls_context() -> ssl.SSLContext:
    """Slow, since it reads every trusted root."""
    context = ssl.create_default_context()
    # From 3.13 on, Python also demands RFC 5280's formalities, such as a critical flag on a root's basic
    # constraints, and many companies' roots lack them. Signatures, dates and names are checked either way.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
