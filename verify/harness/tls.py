"""A certificate for a server on loopback."""

import shutil
import ssl
import subprocess
import unittest

from harness.processes import scratch


def self_signed():
    """Returns a server's context, and the file that a client must trust."""
    if not shutil.which("openssl"):
        raise unittest.SkipTest("it needs openssl")
    key, certificate = scratch() / "key.pem", scratch() / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=engine -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate
