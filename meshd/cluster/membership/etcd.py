"""etcd, through its v3 HTTP gateway: JSON with keys and values in base64, and int64 as text."""

import json
import ssl
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any

import httpx
import trio

from meshd.cluster.membership.store import CALL_S, EtcdAway, Value, WriteNotSent

_QUIET_WATCH_S = 10.0  # a watch can break without a word, so none is trusted for longer
# As in etcd's own client, these call for another login.
_STALE_LOGIN = "invalid auth token", "revision of auth store is old", "user name is empty"
_NO_AUTHENTICATION = "authentication is not enabled"
_WITH_A_LEADER = {"Grpc-Metadata-hasleader": "true"}  # a member that is cut off ends the watch
_REMEDIES = {
    "CommonName": "etcd's HTTP gateway cannot log in by certificate; give --etcd-user, and an "
    "--etcd-cert without a common name",
    "user name is empty": "etcd wants a login; give --etcd-user",
    "certificate verify failed": "check --etcd-ca, and that its certificate names this URL's host",
    "certificate required": "give --etcd-cert and --etcd-key",
    "bad certificate": "give an --etcd-cert from an authority that it trusts",
}


class Etcd:
    def __init__(
        self, urls: Sequence[str], tls: ssl.SSLContext | None, login: tuple[str, str] | None
    ) -> None:
        self._urls = list(urls)
        self._login = login
        self._token: dict[str, str] | None = None  # until a login; empty if it needs none
        self._watching = trio.CancelScope()
        self._http = httpx.AsyncClient(verify=tls or True, trust_env=False, timeout=None)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def read(self, prefix: str) -> tuple[int, dict[str, Value]]:
        answer = await self._call("kv/range", _span(prefix))
        return int(answer["header"]["revision"]), {
            b64decode(kv["key"]).decode(): Value(
                b64decode(kv.get("value", "")), int(kv["mod_revision"])
            )
            for kv in answer.get("kvs", ())
        }

    async def await_change(self, prefix: str, revision: int) -> None:
        """The caller reads all again, so a compaction, which cancels a watch, loses nothing."""
        request = {"create_request": {**_span(prefix), "start_revision": revision + 1}}
        url, headers = f"{self._urls[0]}/v3/watch", (self._token or {}) | _WITH_A_LEADER
        try:
            with trio.move_on_after(_QUIET_WATCH_S) as watching:
                self._watching = watching
                async with self._http.stream("POST", url, json=request, headers=headers) as reply:
                    said = b""
                    async for chunk in reply.aiter_bytes():
                        said += chunk  # whose first line only confirms the watch
                        if said.count(b"\n") > 1 or b'"canceled"' in said or b'"error"' in said:
                            watching.cancel()  # unlike `break`, this unwinds httpx's generators
        except (httpx.HTTPError, OSError) as error:
            raise EtcdAway(f"the watch on etcd broke: {_reason(error)}") from None

    async def swap(self, key: str, revision: int, data: bytes | None, lease: int = 0) -> bool:
        name = _encode(key.encode())
        change: dict[str, Any] = (
            {"request_delete_range": {"key": name}}
            if data is None
            else {"request_put": {"key": name, "value": _encode(data), "lease": str(lease)}}
        )
        unchanged = {"key": name, "target": "MOD", "result": "EQUAL", "mod_revision": str(revision)}
        answer = await self._call(
            "kv/txn", {"compare": [unchanged], "success": [change]}, once=True
        )
        return bool(answer.get("succeeded"))

    async def grant(self, ttl_s: int) -> int:
        return int((await self._call("lease/grant", {"TTL": ttl_s}))["ID"])

    async def renew(self, lease: int) -> bool:
        """A lease that has expired is no error to etcd: the answer just has no TTL."""
        answer = await self._call("lease/keepalive", {"ID": str(lease)})
        return int(answer["result"].get("TTL", 0)) > 0

    async def revoke(self, lease: int) -> None:
        await self._call("lease/revoke", {"ID": str(lease)})

    async def _call(self, path: str, body: object, *, once: bool = False) -> Any:
        """Tries each URL. With `once`, a request that may have arrived is not sent again."""
        troubles = []
        for url in self._urls.copy():
            try:
                with trio.fail_after(CALL_S):
                    return await self._post(url, path, body)
            except (httpx.HTTPError, OSError, trio.TooSlowError, ValueError) as error:
                troubles.append(f"{url}: {_reason(error)}")
                if url == self._urls[0] and len(self._urls) > 1:
                    self._watching.cancel()  # so that it moves along
                self._urls.sort(key=url.__eq__)
                if once and not isinstance(error, httpx.ConnectError):
                    raise EtcdAway(f"etcd is away ({'; '.join(troubles)})") from None
        raise (WriteNotSent if once else EtcdAway)(f"etcd is away ({'; '.join(troubles)})")

    async def _post(self, url: str, path: str, body: object) -> Any:
        """A request that is refused for its login has had no effect, so it may be sent again."""
        if self._login and self._token is None:
            await self._log_in(url, *self._login)
        try:
            return await self._ask(url, path, body, self._token or {})
        except ValueError as refusal:
            if not self._login or not any(words in str(refusal) for words in _STALE_LOGIN):
                raise
        await self._log_in(url, *self._login)
        return await self._ask(url, path, body, self._token or {})

    async def _log_in(self, url: str, name: str, password: str) -> None:
        try:
            answer = await self._ask(
                url, "auth/authenticate", {"name": name, "password": password}, {}
            )
            self._token = {"Authorization": answer["token"]}
        except ValueError as refusal:
            if _NO_AUTHENTICATION not in str(refusal):
                raise
            self._token = {}

    async def _ask(self, url: str, path: str, body: object, headers: dict[str, str]) -> Any:
        reply = await self._http.post(f"{url}/v3/{path}", json=body, headers=headers)
        answer = json.loads(reply.content) if reply.content.startswith(b"{") else {}
        if reply.status_code == httpx.codes.NOT_FOUND and not answer:
            raise ValueError("its HTTP gateway is off; start etcd with --enable-grpc-gateway")
        if reply.is_error or "error" in answer or not answer:
            error = answer.get("error")  # in a stream, that is an object
            in_stream = error.get("message") if isinstance(error, dict) else error
            raise ValueError(answer.get("message") or in_stream or reply.text[:200].strip())
        return answer


def _encode(data: bytes) -> str:
    return b64encode(data).decode()


def _span(prefix: str) -> dict[str, str]:
    past = prefix[:-1] + chr(ord(prefix[-1]) + 1)
    return {"key": _encode(prefix.encode()), "range_end": _encode(past.encode())}


def _reason(error: BaseException) -> str:
    """httpx says nothing of a TLS error but in its causes."""
    if isinstance(error, trio.TooSlowError):
        return "no answer in time"
    while not str(error) and (cause := error.__cause__ or error.__context__):
        error = cause
    text = str(error) or repr(error)
    return "; ".join([text, *(remedy for words, remedy in _REMEDIES.items() if words in text)])
