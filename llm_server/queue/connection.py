"""Makes a Redis client from any URL that the settings allow, and names the ways in which a call can fail."""

from typing import Any
from urllib.parse import urlsplit

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.connection import AbstractConnection, parse_url
from redis.exceptions import AskError, ClusterCrossSlotError, ClusterDownError
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

POOL_SIZE = 10_000  # never the limit: callers are bounded by requests in flight
NO_CLUSTER = "This is a Redis Cluster, which is not supported. Use one Redis, or Redis under Sentinel."


class QueueUnavailable(Exception):
    """Redis cannot be reached, or this process has lost its lease."""


class QueueOutOfMemory(QueueUnavailable):
    """Redis refuses new work until running work has finished."""


class ScriptFailed(QueueUnavailable):
    """One Lua script raised an error. The connection and the lease are as good as before."""


def connect(url: str, timeout: float) -> redis.Redis:
    """Connects on first use. It never repeats a command, since the first try may have run."""
    options: dict[str, Any] = {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
    }
    scheme, _, _ = url.partition("://")
    if not scheme.endswith("+sentinel"):
        return redis.Redis.from_url(url, max_connections=POOL_SIZE, **options)

    authority, _, rest = url.partition("://")[2].partition("/")
    credentials, at, hosts = authority.rpartition("@")
    path, mark, query = rest.partition("?")
    master, _, database = path.strip("/").partition("/")
    given = parse_url(f"redis://{credentials}{at}master/{database}{mark}{query}")  # type: ignore[no-untyped-call]
    del given["host"]
    login = {field: given.pop(f"sentinel_{field}", None) for field in ("username", "password")}
    if scheme.startswith("rediss"):
        options |= {"ssl": True} | {key: value for key, value in given.items() if key.startswith("ssl_")}
    addresses = [
        (parts.hostname or "", parts.port or 0) for parts in (urlsplit(f"//{host}") for host in hosts.split(","))
    ]
    quick = {"socket_timeout": min(timeout, 1), "socket_connect_timeout": min(timeout, 1)}
    sentinel = Sentinel(addresses, sentinel_kwargs=options | login | quick)
    client: redis.Redis = sentinel.master_for(master, max_connections=POOL_SIZE, **(options | given))
    return client


def has_moved(client: redis.Redis, connection: Any) -> bool:
    """Whether Sentinel names another master than this connection's. The old one may well go on answering."""
    pool = client.connection_pool
    if not isinstance(pool, SentinelConnectionPool):
        return False
    try:
        return bool(pool.get_master_address() != (connection.host, connection.port))  # type: ignore[no-untyped-call]
    except redis.RedisError:
        return False  # without its sentinels, a master still works


def write(connection: AbstractConnection, commands: list[Any]) -> None:
    """Sends any number of commands in one write. The caller reads a reply for each."""
    packed = b"".join(map(hiredis.pack_command, commands))
    connection.send_packed_command([packed], check_health=False)  # type: ignore[no-untyped-call]


def set_large(client: redis.Redis, key: str, data: bytes, seconds: int) -> None:
    """A SET whose value goes to the socket as it is. Packing it as a command would copy it three times."""
    command: Any = ("SETEX", key, seconds, b"")
    head = hiredis.pack_command(command).removesuffix(b"0\r\n\r\n")
    connection: Any = client.connection_pool.get_connection()
    try:
        connection.send_packed_command([b"%b%d\r\n" % (head, len(data)), data, b"\r\n"])
        connection.read_response()
    finally:
        client.connection_pool.release(connection)


def describe_failure(error: Exception) -> str:
    """Why Redis failed, in words for the admin."""
    is_cluster = isinstance(error, AskError | ClusterDownError | ClusterCrossSlotError)
    return NO_CLUSTER if is_cluster or "not allowed in cluster mode" in str(error) else str(error)


def check_server(url: str) -> str:
    """Returns the server's version. Raises ValueError if the proxy cannot use that server, or RedisError."""
    with connect(url, timeout=5) as client:
        try:
            info: Any = client.info()
            if info.get("cluster_enabled"):
                raise ValueError(NO_CLUSTER)
            if int(str(info["redis_version"]).partition(".")[0]) < 7:
                raise ValueError(f"version {info['redis_version']} is too old; use Redis 7 or later, or Valkey")
            client.eval("#!lua flags=no-writes\nreturn 1", 0)  # some hosted services refuse scripts that name no keys
        except redis.ResponseError as error:
            raise ValueError(describe_failure(error)) from None
    return str(info["redis_version"])
