"""The folder that `--tls` names. Whoever holds a certificate from its authority is a host."""

import os
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from meshd.errors import InputError
from meshd.relay.openssl import AUTHORITY, CERTIFICATE, FILES, KEY

_VALID = timedelta(days=3650)


def make(folder: Path) -> list[Path]:
    """The authority's key is not kept, so it never signs anything else."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    if taken := [name for name in FILES if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} exists, and hosts may rely on it; name a new folder")
    signer, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    authority = x509.Name.from_rfc4514_string(f"CN=meshd cluster {os.urandom(6).hex()}")
    now, pem = datetime.now(UTC), serialization.Encoding.PEM

    def certify(name: x509.Name, subject: ec.EllipticCurvePrivateKey) -> bytes:
        public = subject.public_key()
        builder = x509.CertificateBuilder(
            authority,
            name,
            public,
            x509.random_serial_number(),
            now - timedelta(days=1),
            now + _VALID,
        )
        builder = builder.add_extension(x509.BasicConstraints(subject is signer, None), True)
        return builder.sign(signer, hashes.SHA256()).public_bytes(pem)

    contents = (
        certify(authority, signer),
        certify(x509.Name.from_rfc4514_string("CN=meshd host"), key),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for name, data in zip(FILES, contents, strict=True):
            with open(
                os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"
            ) as file:
                file.write(data)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    return [folder / name for name in FILES]


def context(folder: Path, *, server_side: bool) -> ssl.SSLContext:
    """Hosts are known by their authority and not by name, so all may share one certificate."""
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise InputError(f"--tls: {folder} has no {missing[0]}; make the folder with `meshd certs`")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    tls.minimum_version = ssl.TLSVersion.TLSv1_3
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_REQUIRED
    try:
        tls.load_verify_locations(folder / AUTHORITY)
        tls.load_cert_chain(folder / CERTIFICATE, folder / KEY, password=b"")
    except OSError as error:
        raise InputError(f"--tls: cannot use the files in {folder}: {error}") from None
    return tls
